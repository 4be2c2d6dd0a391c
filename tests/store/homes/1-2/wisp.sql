BEGIN TRANSACTION;
CREATE TABLE accepted_from (session_id TEXT PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE audit (seq INTEGER PRIMARY KEY, session_id TEXT NOT NULL, line TEXT NOT NULL);
INSERT INTO "audit" VALUES(1,'ses_1a2aedaa6cc8d649e4825f4ca32','{"seq":1,"at":"2026-12-25T20:18:14.882Z","sessionId":"ses_1a2aedaa6cc8d649e4825f4ca32","runId":"run_1a2aedaa6d45b89e3c99e046457","tool":"fs_list","ok":true,"durationMs":1,"decision":"allow","args":{},"prevHash":"0000000000000000000000000000000000000000000000000000000000000000"}');
INSERT INTO "audit" VALUES(2,'ses_1a2aedaa72068412cd1df78dcf6','{"seq":2,"at":"2026-12-25T20:18:14.981Z","sessionId":"ses_1a2aedaa72068412cd1df78dcf6","runId":"run_1a2aedaa729cd4abebc3c5fbc5b","tool":"bash_run","ok":false,"durationMs":0,"decision":"allow","args":{"command":"string"},"prevHash":"2a125db4979dae1d75a92c0a7b3e2ecad317134790c01fad4d4e00a345a1f763"}');
CREATE TABLE audit_written (seq INTEGER NOT NULL);
INSERT INTO "audit_written" VALUES(2);
CREATE TABLE baselines (project_root TEXT PRIMARY KEY, document TEXT NOT NULL);
CREATE TABLE deliveries (
        id TEXT PRIMARY KEY,
        webhook_id TEXT NOT NULL,
        session_id TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        tries INTEGER NOT NULL DEFAULT 0,
        first_tried_at INTEGER,
        due_at INTEGER NOT NULL DEFAULT 0,
        body BLOB NOT NULL
    );
CREATE TABLE memories (
        session_id TEXT PRIMARY KEY,
        summary TEXT NOT NULL,
        start INTEGER NOT NULL,
        pinned INTEGER NOT NULL,
        clipped INTEGER NOT NULL,
        bare INTEGER NOT NULL
    , kept TEXT NOT NULL DEFAULT '[]');
INSERT INTO "memories" VALUES('ses_1a2aedaa66b4eb31a41f4082532','The owner likes plums.',6,-1,6,0,'[]');
INSERT INTO "memories" VALUES('ses_1a2aedaa6cc8d649e4825f4ca32','',0,-1,1,0,'[]');
CREATE TABLE messages (
        session_id TEXT NOT NULL,
        position INTEGER NOT NULL,
        id TEXT NOT NULL,
        run_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        role TEXT NOT NULL,
        unanswered INTEGER NOT NULL DEFAULT 0,
        created_at INTEGER NOT NULL,
        text TEXT NOT NULL,
        rest TEXT, attachments TEXT,
        UNIQUE (session_id, position)
    );
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',0,'msg_1a2aedaa676f1f160f099c14778','run_1a2aedaa671542fad19ca657df7','run_1a2aedaa671542fad19ca657df7','user',0,1798229894774,'note 0: plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums ',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',1,'msg_1a2aedaa68423873af37de6987f','run_1a2aedaa671542fad19ca657df7','run_1a2aedaa671542fad19ca657df7','assistant',0,1798229894788,'ok',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',2,'msg_1a2aedaa691588e48b2d8c94bf2','run_1a2aedaa691cf6afff595efaf8c','run_1a2aedaa691cf6afff595efaf8c','user',0,1798229894801,'note 1: plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums ',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',3,'msg_1a2aedaa69701e84fc089c4937e','run_1a2aedaa691cf6afff595efaf8c','run_1a2aedaa691cf6afff595efaf8c','assistant',0,1798229894807,'ok',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',4,'msg_1a2aedaa6a06b67901cbc152ad0','run_1a2aedaa6a02de004f67e85050c','run_1a2aedaa6a02de004f67e85050c','user',0,1798229894816,'note 2: plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums ',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',5,'msg_1a2aedaa6a8486a42ab76b7bff0','run_1a2aedaa6a02de004f67e85050c','run_1a2aedaa6a02de004f67e85050c','assistant',0,1798229894824,'ok',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',6,'msg_1a2aedaa6af7686d48d5455c9aa','run_1a2aedaa6afe0340ef76828e9bc','run_1a2aedaa6afe0340ef76828e9bc','user',0,1798229894831,'note 3: plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums plums ',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa66b4eb31a41f4082532',7,'msg_1a2aedaa6c4e1d75505ddb81bb0','run_1a2aedaa6afe0340ef76828e9bc','run_1a2aedaa6afe0340ef76828e9bc','assistant',0,1798229894852,'ok',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa6cc8d649e4825f4ca32',0,'msg_1a2aedaa6d73672fd2cfd2b9c1f','run_1a2aedaa6d45b89e3c99e046457','run_1a2aedaa6d45b89e3c99e046457','user',0,1798229894871,'look

[image]','{"parts":[{"type":"text","text":"look"},{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAA"}}]}',NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa6cc8d649e4825f4ca32',1,'msg_1a2aedaa6dfe1ab2fa6b02eaad1','run_1a2aedaa6d45b89e3c99e046457','run_1a2aedaa6d45b89e3c99e046457','assistant',0,1798229894879,'','{"calls":[{"id":"call_1","name":"fs_list","arguments":"{}","extra":null}]}',NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa6cc8d649e4825f4ca32',2,'msg_1a2aedaa6e597fdc5e630a901e2','run_1a2aedaa6d45b89e3c99e046457','run_1a2aedaa6d45b89e3c99e046457','tool',0,1798229894885,'The folder is empty.','{"call_id":"call_1"}',NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa6cc8d649e4825f4ca32',3,'msg_1a2aedaa6f137a7c9a72bf5d306','run_1a2aedaa6d45b89e3c99e046457','run_1a2aedaa6d45b89e3c99e046457','assistant',0,1798229894897,'Nothing here.',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa72068412cd1df78dcf6',0,'msg_1a2aedaa72a41f3a0b7c6e8651e','run_1a2aedaa729cd4abebc3c5fbc5b','run_1a2aedaa729cd4abebc3c5fbc5b','user',0,1798229894954,'live',NULL,NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa72068412cd1df78dcf6',1,'msg_1a2aedaa7384f95c92857bbf154','run_1a2aedaa729cd4abebc3c5fbc5b','run_1a2aedaa729cd4abebc3c5fbc5b','assistant',0,1798229894968,'','{"calls":[{"id":"call_2","name":"bash_run","arguments":"{\"command\":\"touch begun; sleep 60\"}","extra":null}]}',NULL);
INSERT INTO "messages" VALUES('ses_1a2aedaa72068412cd1df78dcf6',2,'msg_1a2cc435dd1952c7c2db9500ef1','run_1a2aedaa729cd4abebc3c5fbc5b','run_1a2aedaa729cd4abebc3c5fbc5b','tool',0,1798723296721,'Error: this call was interrupted, and it may have acted. Check its effect before you try it again.','{"call_id":"call_2","ended":"failed"}',NULL);
CREATE TABLE open_calls (run_id TEXT NOT NULL, call_id TEXT NOT NULL, record TEXT NOT NULL);
CREATE TABLE project_settings (project_root TEXT PRIMARY KEY, document TEXT NOT NULL);
CREATE TABLE retired_keys (digest BLOB PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "retired_keys" VALUES(X'283BB9DEEF02E6843ABFB538EFA1ECA70801BD8A701C3F98191E123496339247');
CREATE TABLE rules (
        project_root TEXT NOT NULL,
        tool TEXT NOT NULL,
        args TEXT NOT NULL,
        decision TEXT NOT NULL,
        trusted_only INTEGER NOT NULL,
        PRIMARY KEY (project_root, tool, args)
    ) WITHOUT ROWID;
INSERT INTO "rules" VALUES('','fs_glob','','allow',0);
INSERT INTO "rules" VALUES('','fs_grep','','deny',0);
INSERT INTO "rules" VALUES('','fs_list','','allow',0);
INSERT INTO "rules" VALUES('','fs_read','','allow',0);
INSERT INTO "rules" VALUES('','skill_load','','allow',0);
INSERT INTO "rules" VALUES('{project}','bash_run','','allow',0);
CREATE TABLE runs (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        session_id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        retry_of TEXT,
        key TEXT,
        fingerprint TEXT,
        model_preference TEXT,
        status TEXT NOT NULL,
        ended_at INTEGER,
        last_event_id INTEGER,
        outcome TEXT
    , diagnostics TEXT, mode TEXT NOT NULL DEFAULT 'policy', expires_at INTEGER, confirmations TEXT, restored INTEGER, sender TEXT NOT NULL DEFAULT '', session_creator TEXT NOT NULL DEFAULT '', options TEXT, spent TEXT);
INSERT INTO "runs" VALUES(1,'run_1a2aedaa671542fad19ca657df7','ses_1a2aedaa66b4eb31a41f4082532','run_1a2aedaa671542fad19ca657df7',1798229894769,NULL,NULL,NULL,NULL,'completed',1798229894789,4,'{"runId":"run_1a2aedaa671542fad19ca657df7","sessionId":"ses_1a2aedaa66b4eb31a41f4082532","status":"completed","output":{"text":"ok","truncated":false},"toolCalls":[],"usage":{"inputTokens":10,"outputTokens":5,"totalTokens":15},"artifacts":[],"model":"scripted-1","warnings":[],"createdAt":"2026-12-25T20:18:14.769Z"}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
INSERT INTO "runs" VALUES(2,'run_1a2aedaa691cf6afff595efaf8c','ses_1a2aedaa66b4eb31a41f4082532','run_1a2aedaa691cf6afff595efaf8c',1798229894801,NULL,NULL,NULL,NULL,'completed',1798229894807,4,'{"runId":"run_1a2aedaa691cf6afff595efaf8c","sessionId":"ses_1a2aedaa66b4eb31a41f4082532","status":"completed","output":{"text":"ok","truncated":false},"toolCalls":[],"usage":{"inputTokens":10,"outputTokens":5,"totalTokens":15},"artifacts":[],"model":"scripted-1","warnings":[],"createdAt":"2026-12-25T20:18:14.801Z"}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
INSERT INTO "runs" VALUES(3,'run_1a2aedaa6a02de004f67e85050c','ses_1a2aedaa66b4eb31a41f4082532','run_1a2aedaa6a02de004f67e85050c',1798229894816,NULL,NULL,NULL,NULL,'completed',1798229894824,4,'{"runId":"run_1a2aedaa6a02de004f67e85050c","sessionId":"ses_1a2aedaa66b4eb31a41f4082532","status":"completed","output":{"text":"ok","truncated":false},"toolCalls":[],"usage":{"inputTokens":10,"outputTokens":5,"totalTokens":15},"artifacts":[],"model":"scripted-1","warnings":[],"createdAt":"2026-12-25T20:18:14.816Z"}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
INSERT INTO "runs" VALUES(4,'run_1a2aedaa6afe0340ef76828e9bc','ses_1a2aedaa66b4eb31a41f4082532','run_1a2aedaa6afe0340ef76828e9bc',1798229894831,NULL,NULL,NULL,NULL,'completed',1798229894852,4,'{"runId":"run_1a2aedaa6afe0340ef76828e9bc","sessionId":"ses_1a2aedaa66b4eb31a41f4082532","status":"completed","output":{"text":"ok","truncated":false},"toolCalls":[],"usage":{"inputTokens":30,"outputTokens":15,"totalTokens":45},"artifacts":[],"model":"scripted-1","warnings":[],"createdAt":"2026-12-25T20:18:14.831Z"}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
INSERT INTO "runs" VALUES(5,'run_1a2aedaa6d45b89e3c99e046457','ses_1a2aedaa6cc8d649e4825f4ca32','run_1a2aedaa6d45b89e3c99e046457',1798229894868,NULL,'answered','a12f67b6217320b038b66c95cb3f7c91e20c855f6ccd659abbcc6a04b712c88c',NULL,'completed',1798229894897,6,'{"runId":"run_1a2aedaa6d45b89e3c99e046457","sessionId":"ses_1a2aedaa6cc8d649e4825f4ca32","status":"completed","output":{"text":"Nothing here.","truncated":false},"toolCalls":[{"name":"fs_list","args":{},"ok":true,"durationMs":1,"decision":"allow"}],"usage":{"inputTokens":20,"outputTokens":10,"totalTokens":30},"artifacts":[],"model":"scripted-1","warnings":[],"createdAt":"2026-12-25T20:18:14.868Z"}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
INSERT INTO "runs" VALUES(6,'run_1a2aedaa729cd4abebc3c5fbc5b','ses_1a2aedaa72068412cd1df78dcf6','run_1a2aedaa729cd4abebc3c5fbc5b',1798229894953,NULL,'live','161ee58884b871bc07d14c26f789c5011abcf5ca1a62d4080756d16d807cf768',NULL,'failed',1798723296723,2000000000,'{"runId":"run_1a2aedaa729cd4abebc3c5fbc5b","sessionId":"ses_1a2aedaa72068412cd1df78dcf6","status":"failed","output":{"text":"","truncated":false},"toolCalls":[{"name":"bash_run","args":{"command":"string"},"ok":false,"durationMs":0,"decision":"allow"}],"usage":{"inputTokens":10,"outputTokens":5,"cachedInputTokens":0,"reasoningTokens":0,"totalTokens":15},"artifacts":[],"model":"scripted-1","warnings":[],"createdAt":"2026-12-25T20:18:14.953Z","failure":{"reason":"shutdown","message":"The Runtime stopped before the Run ended; send it again with the same key."}}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
INSERT INTO "runs" VALUES(7,'run_1a2aedaa742997b3ea314de441b','ses_1a2aedaa72068412cd1df78dcf6','run_1a2aedaa742997b3ea314de441b',1798229894978,NULL,'queued','8d59fdbf922ba43f8d46c730eeb8e27aafc0afe7feebf15bb87a2be4a91dc01e',NULL,'failed',1798723296723,2000000000,'{"runId":"run_1a2aedaa742997b3ea314de441b","sessionId":"ses_1a2aedaa72068412cd1df78dcf6","status":"failed","output":{"text":"","truncated":false},"toolCalls":[],"usage":{"inputTokens":0,"outputTokens":0,"cachedInputTokens":0,"reasoningTokens":0,"totalTokens":0},"artifacts":[],"model":null,"warnings":[],"createdAt":"2026-12-25T20:18:14.978Z","failure":{"reason":"shutdown","message":"The Runtime stopped before the Run ended; send it again with the same key."}}',NULL,'policy',NULL,NULL,NULL,'','',NULL,NULL);
CREATE TABLE sessions (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        project_root TEXT NOT NULL,
        origin TEXT NOT NULL,
        external_key TEXT,
        title TEXT,
        created_at INTEGER NOT NULL,
        updated_at INTEGER NOT NULL,
        tainted INTEGER NOT NULL DEFAULT 1,
        creator TEXT NOT NULL DEFAULT ''
    );
INSERT INTO "sessions" VALUES(1,'ses_1a2aedaa66b4eb31a41f4082532','{project}','cli','long','Compacted',1798229894763,1798229894852,1,'');
INSERT INTO "sessions" VALUES(2,'ses_1a2aedaa6cc8d649e4825f4ca32','{project}','desktop','done',NULL,1798229894860,1798229894897,1,'');
INSERT INTO "sessions" VALUES(3,'ses_1a2aedaa72068412cd1df78dcf6','{project}','desktop','crashed',NULL,1798229894944,1798723296723,1,'');
CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        document TEXT NOT NULL,
        spent_on INTEGER NOT NULL DEFAULT 0,
        spent INTEGER NOT NULL DEFAULT 0
    );
CREATE TABLE usage (
        grouping TEXT NOT NULL,
        day TEXT NOT NULL,
        key TEXT NOT NULL,
        runs INTEGER NOT NULL,
        input INTEGER NOT NULL,
        output INTEGER NOT NULL,
        cached INTEGER NOT NULL,
        reasoning INTEGER NOT NULL,
        cost REAL,
        PRIMARY KEY (grouping, day, key)
    ) WITHOUT ROWID;
INSERT INTO "usage" VALUES('day','2026-12-31','2026-12-31',2,10,5,0,0,NULL);
INSERT INTO "usage" VALUES('model','2026-12-31','',1,0,0,0,0,NULL);
INSERT INTO "usage" VALUES('model','2026-12-31','scripted-1',1,10,5,0,0,NULL);
INSERT INTO "usage" VALUES('project','2026-12-31','{project}',2,10,5,0,0,NULL);
INSERT INTO "usage" VALUES('token','2026-12-31','owner',2,10,5,0,0,NULL);
CREATE TABLE waiting_messages (turn_id TEXT PRIMARY KEY, session_id TEXT NOT NULL, content TEXT NOT NULL);
INSERT INTO "waiting_messages" VALUES('run_1a2aedaa742997b3ea314de441b','ses_1a2aedaa72068412cd1df78dcf6','{"text":"queued","parts":[]}');
CREATE TABLE webhooks (
        id TEXT PRIMARY KEY,
        url TEXT NOT NULL,
        secret TEXT NOT NULL,
        project_root TEXT,
        created_at INTEGER NOT NULL,
        events TEXT NOT NULL,
        pending INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0,
        last_error TEXT,
        failing_since INTEGER
    );
CREATE INDEX runs_by_session ON runs (session_id);
CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_key ON runs (key) WHERE key IS NOT NULL;
CREATE INDEX retries_by_turn ON runs (turn_id) WHERE retry_of IS NOT NULL;
CREATE INDEX audit_by_session ON audit (session_id);
CREATE INDEX parked_runs ON runs (session_id, id, expires_at) WHERE status = 'parked';
CREATE INDEX runs_by_creator ON runs (session_creator) WHERE session_creator != '';
CREATE UNIQUE INDEX sessions_by_key ON sessions (external_key, creator) WHERE external_key IS NOT NULL;
CREATE INDEX sessions_by_origin ON sessions (origin);
CREATE INDEX sessions_by_project ON sessions (project_root);
CREATE INDEX sessions_by_creator ON sessions (creator) WHERE creator != '';
CREATE INDEX deliveries_by_due ON deliveries (webhook_id, due_at);
CREATE INDEX deliveries_by_age ON deliveries (webhook_id, created_at);
CREATE INDEX deliveries_by_session ON deliveries (session_id);
CREATE TRIGGER delivery_added AFTER INSERT ON deliveries
        BEGIN UPDATE webhooks SET pending = pending + 1 WHERE id = new.webhook_id; END;
CREATE TRIGGER delivery_deleted AFTER DELETE ON deliveries
        BEGIN UPDATE webhooks SET pending = pending - 1 WHERE id = old.webhook_id; END;
COMMIT;
PRAGMA user_version = 2;
