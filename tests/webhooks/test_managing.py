"""The routes and the commands."""

import json

import pytest

from tests.support.receiver import RUN_EVENTS


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"url": "127.0.0.1/private"}, "http or https"),
        ({"url": "file:///private"}, "http or https"),
        ({"url": "http:///private"}, "valid host"),
        ({"url": "http://a..invalid/private"}, "valid host"),
        ({"url": "http://[::1/private"}, "valid host"),
        ({"url": "http://127.0.0.1:99999/private"}, "port"),
        ({"url": "http://127.0.0.1:0/private"}, "port 0"),
        ({"url": "http://me:private@127.0.0.1/"}, "password"),
        ({"url": "http://127.0.0.1/#private"}, "fragment"),
        ({"url": "http://127.0.0.1/private\r\nA: b"}, "ASCII"),
        ({"url": "http://127.0.0.1/private/é"}, "ASCII"),
        ({"headers": {"A": "private\r\nB: c"}}, "one line"),
        ({"headers": {"A": "private\n"}}, "one line"),
        ({"headers": {"A": "privaté"}}, "ASCII"),
        ({"headers": {"A": " "}}, "empty"),
        ({"headers": {"A": ["private"]}}, "string"),
        ({"headers": {"A": "private" * 3000}}, "at most"),
        ({"headers": {"A: private\r\nB": "c"}}, "name"),
        ({"headers": {"A": "private", "a": "private"}}, "twice"),
        ({"headers": {"Host": "private"}}, "Host"),
        ({"headers": {"Webhook-Signature": "private"}}, "Webhook-Signature"),
        ({"events": []}, "events"),
        ({"events": ["run.started"]}, "run.completed"),
        ({"projectRoot": "relative"}, "absolute"),
    ],
)
def test_a_bad_webhook_is_refused_without_quoting_its_url(reused, receiver, fields, fault):
    answer = reused.request("POST", "/v1/webhooks", {"url": receiver.url, "events": RUN_EVENTS} | fields)
    assert answer.status == 400
    assert fault in answer.json["error"]
    assert "private" not in answer.json["error"]
    assert reused.get("/v1/webhooks")["webhooks"] == []


def test_the_commands_add_test_list_and_remove(wisp, receiver):
    _, webhook, _, receiver.secret = wisp.cli(
        "webhooks",
        "add",
        receiver.url,
        "--header",
        "X-Team: private a",
        "--header-stdin",
        input="Authorization: Bearer private\n",
    ).stdout.split()
    tested = wisp.restart().cli("webhooks", "test", webhook)
    assert (tested.returncode, tested.stdout) == (0, "delivered\n")
    assert [(each.type, each.data) for each in receiver.tries] == [("webhook.test", {"webhookId": webhook})]
    assert receiver.tries[0].headers.items() >= {("authorization", "Bearer private"), ("x-team", "private a")}
    receiver.answer = 404
    tested = wisp.cli("webhooks", "test", webhook)
    assert (tested.returncode, tested.stdout) == (1, "not delivered: the receiver answered HTTP 404\n")

    [listed] = json.loads(wisp.cli("webhooks", "list", "--json").stdout)["webhooks"]
    assert (listed["events"], listed["lastError"]) == (RUN_EVENTS, None)
    assert "secret" not in listed
    assert listed["headerNames"] == ["X-Team", "Authorization"]
    assert "private" not in json.dumps(listed) + wisp.log
    assert "every Project  0 pending  0 failed" in wisp.cli("webhooks", "list").stdout

    assert wisp.cli("webhooks", "remove", webhook).returncode == 0
    for action in ("remove", "test"):
        gone = wisp.cli("webhooks", action, webhook)
        assert gone.returncode == 1
        assert "webhook" in gone.stderr
