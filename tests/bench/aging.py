"""The phases of strain.py that measure an old or a full home, most of them in turns with a young one."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter as now

import rows
from harness import Http, milliseconds, report, status_field, timed_run, usage


def age(start, work):
    """A young home has just enough rows to fill each page, so that like is compared with like."""

    def use(state, runs):
        with start(state=state) as (peer, pid, _):
            http = Http(peer.port, peer.headers)
            for _ in range(runs):
                peer.run(http, session := peer.session(http), "!read missing")
            os.kill(pid, signal.SIGTERM)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        return session

    def measure(state, session, middle):
        with start(state=state) as (peer, pid, started):
            http, project = Http(peer.port, peer.headers), state / "project"
            row = {"start_ms": started, "run_ms": median(timed_run(peer, http) for _ in range(100))}
            for name, path in {
                "sessions": "sessions?",
                "sessions_deep": f"sessions?cursor={middle}",
                "sessions_by_project": f"sessions?origin=desktop&projectRoot={project}",
                "sessions_none": "sessions?origin=cli",
                "history": f"sessions/{session}/history?",
                "runs": "runs?",
                "runs_deep": f"runs?status=completed&cursor={middle}",
                "runs_none": "runs?status=failed",
                "audit": "audit?",
                "audit_deep": f"audit?cursor={middle}",
                "audit_by_session": f"audit?sessionId={session}",
            }.items():
                row[f"{name}_ms"] = median(
                    milliseconds(partial(http.call, "GET", f"/v1/{path}")) for _ in range(50)
                )
            return row | {"rss_mib": usage(pid)[1]}

    with tempfile.TemporaryDirectory(dir=work) as young, tempfile.TemporaryDirectory(dir=work) as old:
        use(Path(old), 1)
        rows.fill(Path(old, ".wisp"), 100_000, 1_000_000)
        os.sync()
        homes = [(Path(young), use(Path(young), 120), 60), (Path(old), use(Path(old), 120), 50_000)]
        rounds = [[measure(*home) for home in homes] for _ in range(7)]
        for key in rounds[0][0]:
            before, after = (median(pair[side][key] for pair in rounds) for side in (0, 1))
            report(phase="age", figure=key, young=before, old=after, ratio=after / before)
        with start(state=Path(old)) as (peer, _, _):
            began, result = now(), Http(peer.port, peer.headers).call("GET", "/v1/audit/verify")
            report(phase="age", figure="verify", ok=result["ok"], rows=result["rows"], seconds=now() - began)


def backup(start, work):
    """A home with 100,000 Sessions is backed up under four clients' keyed Runs, and restored elsewhere."""

    def keyed(http, session, key):
        return http.post(f"/v1/sessions/{session}/runs", {"input": "!read missing", "idempotencyKey": key})

    def client(number):
        http = Http(peer.port, peer.headers)
        while not stop:
            session, began = peer.session(http), now()
            outcome = keyed(http, session, key := f"{number}-{began}")
            answered.append((began, now(), key, outcome))

    def command(state, *words):
        """Its seconds, and its peak of memory in MiB."""
        began, argv = now(), [peer.root / "bin/wisp", *words]
        process = subprocess.Popen(argv, env={"HOME": str(state)}, stdout=subprocess.DEVNULL)
        _, process.returncode, used = os.wait4(process.pid, 0)
        assert process.returncode == 0
        return now() - began, used.ru_maxrss / 1024

    with tempfile.TemporaryDirectory(dir=work) as folder:
        old, new, file = (Path(folder, name) for name in ("old", "new", "backup.tar"))
        old.mkdir()
        with start(state=old) as (peer, _, _):
            http = Http(peer.port, peer.headers)
            keyed(http, peer.session(http), "first")
        rows.fill(old / ".wisp", 100_000, 1_000_000)
        os.sync()
        answered, stop = [], False
        with start(state=old) as (peer, pid, _), ThreadPoolExecutor(4) as pool:
            clients = pool.map(client, range(4))
            time.sleep(3)
            before, began = status_field(pid, "VmHWM"), now()
            try:
                seconds, command_mib = command(old, "backup", file)
            finally:
                stop = True
            list(clients)
            during = [1000 * (end - begin) for begin, end, *_ in answered if end > began]
            report(
                phase="backup",
                archive_mib=file.stat().st_size / 2**20,
                seconds=seconds,
                runs=len(during),
                run_before_ms=median(1000 * (end - begin) for begin, end, *_ in answered if end < began),
                run_ms=median(during),
                run_max_ms=max(during),
                more_peak_mib=(status_field(pid, "VmHWM") - before) / 1024,
                command_mib=command_mib,
            )
        seconds, command_mib = command(new, "restore", file)
        with start(state=new) as (peer, _, _):
            http = Http(peer.port, peer.headers)
            earlier = [(key, outcome) for _, end, key, outcome in answered if end < began]
            replayed = sum(keyed(http, outcome["sessionId"], key) == outcome for key, outcome in earlier)
            report(
                phase="restore",
                seconds=seconds,
                command_mib=command_mib,
                keys=len(earlier),
                replayed=replayed,
                verified=http.call("GET", "/v1/audit/verify")["ok"],
            )


def parked(start, work):
    """Two homes, of which one has 10,000 parked Runs. They are copies of one real one."""
    start = partial(start, WISP_CONFIRMATION_MODES='["policy", "interactive"]')

    def prepare(state, copies):
        with start(state=state) as (peer, _, _):
            http = Http(peer.port, peer.headers)
            http.post("/v1/permissions/rule", {"tool": "fs_read", "decision": "ask"})
            body = {"input": "!read data", "confirmationMode": "interactive"}
            session = peer.session(http)
            assert http.post(f"/v1/sessions/{session}/runs", body)["status"] == "parked"
        rows.copy_session(state / ".wisp", session, copies)

    def measure(state):
        with start(state=state) as (peer, pid, started):
            http = Http(peer.port, peer.headers)
            run_ms = median(timed_run(peer, http) for _ in range(200))
            return {"start_ms": started, "run_ms": run_ms, "rss_mib": usage(pid)[1]}

    with tempfile.TemporaryDirectory(dir=work) as folder:
        homes = Path(folder, "few"), Path(folder, "many")
        for state, copies in zip(homes, (1, 10_000), strict=True):
            state.mkdir()
            prepare(state, copies)
        os.sync()
        rounds = [list(map(measure, homes)) for _ in range(15)]
        for key in rounds[0][0]:
            few, many = (median(pair[side][key] for pair in rounds) for side in (0, 1))
            report(phase="parked", figure=key, few=few, many=many, ratio=many / few)

    # And 10,000 that park while it runs.
    with start() as (peer, pid, _):
        http = Http(peer.port, peer.headers)
        http.post("/v1/permissions/rule", {"tool": "fs_read", "decision": "ask"})
        before = usage(pid)[1]
        for _ in range(10_000):
            http.post(
                f"/v1/sessions/{peer.session(http)}/runs",
                {"input": "!read data", "confirmationMode": "interactive"},
            )
        report(phase="parked", figure="added_mib", live=usage(pid)[1] - before)


def ledger(start, work):
    """A new home, and one with 100 Service Tokens whose Runs, a million in all, fill a year of the ledger."""

    def prepare(state, tokens):
        with start(state=state) as (peer, _, _):
            http, fields = (
                Http(peer.port, peer.headers),
                {"scopes": ["run"], "projects": [str(state / "project")]},
            )
            made = [http.post("/v1/tokens", {"name": f"t{number}", **fields}) for number in range(tokens)]
        if tokens > 1:
            rows.fill_ledger(state / ".wisp", 1_000_000)
        return state, made[-1]["token"]

    def measure(state, token):
        with start(state=state) as (peer, _, _):
            http = Http(peer.port, {"authorization": f"Bearer {token}"})
            row = {"run_ms": median(timed_run(peer, http) for _ in range(100))}
            for by in ("day", "model", "token"):
                command = [peer.root / "bin/wisp", "usage", "--group-by", by]
                run = partial(
                    subprocess.run, command, env={"HOME": str(state)}, check=True, capture_output=True
                )
                row[f"usage_by_{by}_ms"] = median(milliseconds(run) for _ in range(3))
            return row

    with tempfile.TemporaryDirectory(dir=work) as new, tempfile.TemporaryDirectory(dir=work) as old:
        homes = [prepare(Path(new), 1), prepare(Path(old), 100)]
        os.sync()
        rounds = [[measure(*home) for home in homes] for _ in range(7)]
        for key in rounds[0][0]:
            before, after = (median(pair[side][key] for pair in rounds) for side in (0, 1))
            report(phase="ledger", figure=key, new=before, old=after, ratio=after / before)


def backlog(start, work):
    """Two homes have a webhook whose receiver is down, and one of them has 100,000 deliveries waiting."""

    def prepare(state, url, copies):
        with start(state=state) as (peer, _, _):
            http = Http(peer.port, peer.headers)
            http.post("/v1/webhooks", {"url": url, "events": ["run.completed"]})
            timed_run(peer, http)
        rows.copy_delivery(state / ".wisp", copies)

    def measure(state):
        with start(state=state) as (peer, pid, started):
            http = Http(peer.port, peer.headers)
            listing = partial(http.call, "GET", "/v1/webhooks")
            return {
                "start_ms": started,
                "run_ms": median(timed_run(peer, http) for _ in range(100)),
                "webhooks_ms": median(milliseconds(listing) for _ in range(50)),
                "rss_mib": usage(pid)[1],
                "pending": listing()["webhooks"][0]["pending"],
            }

    with tempfile.TemporaryDirectory(dir=work) as folder, socket.socket() as down:
        down.bind(("127.0.0.1", 0))  # never listens, so it refuses every connection
        homes = Path(folder, "short"), Path(folder, "long")
        for state, copies in zip(homes, (1, 100_000), strict=True):
            state.mkdir()
            prepare(state, f"http://127.0.0.1:{down.getsockname()[1]}", copies)
        os.sync()
        rounds = [list(map(measure, homes)) for _ in range(7)]
        for key in rounds[0][0]:
            short, long = (median(pair[side][key] for pair in rounds) for side in (0, 1))
            report(phase="backlog", figure=key, short=short, long=long, ratio=long / short)
        with start(state=homes[1]) as (peer, _, _):
            http, remover, runs = Http(peer.port, peer.headers), Http(peer.port).conn, []
            path = f"/v1/webhooks/{http.call('GET', '/v1/webhooks')['webhooks'][0]['id']}"
            began = now()
            remover.request("DELETE", path, headers=peer.headers)
            while http.call("GET", "/v1/webhooks")["webhooks"]:
                runs.append(timed_run(peer, http))
            report(phase="backlog", remove_s=now() - began, run_ms=median(runs), run_max_ms=max(runs))
