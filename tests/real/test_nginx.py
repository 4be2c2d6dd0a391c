"""Real nginx in front of the remote listener: as it comes, and as docs/team.md sets it up."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import closing, suppress

import pytest

from tests.support.command import finish, launch, refused
from tests.support.counterparts import need
from tests.support.network import REMOTE, dial, through, write_pair
from tests.support.proxy import Hold, call
from tests.support.runtime import CHECKOUT, TOKEN, eventually, in_background
from tests.support.wire import Wire, post, watch
from wisp.client import Client, tool

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
need(NGINX, "nginx is not installed")
PREFIXED, UPSTREAM, HASHED = re.findall(r"```nginx\n(.*?)```", (CHECKOUT / "docs/team.md").read_text(), re.S)
DEBIAN = "sendfile on; tcp_nopush on; gzip on;"  # what its own nginx.conf adds that bears on responses
TEMPORARY = "".join(
    f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
)


@pytest.fixture(scope="module")
def shared_settings():
    return REMOTE | {"remoteHosts": ["wisps"], "contextWindowTokens": 10**7}


@pytest.fixture
def nginx(tmp_path):
    """Starts nginx with this text in its one `server`, and returns its URL."""
    started = []

    def nginx(server, before="", tls=False):
        with closing(socket.create_server(("127.0.0.1", 0))) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        url, listen = f"http{'s' * tls}://{address}", f"listen {address}{' ssl' * tls};"
        if tls:
            listen += "ssl_certificate {}; ssl_certificate_key {};".format(*write_pair(tmp_path).values())
        (file := tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}"
            f"http {{ access_log off; {DEBIAN} {TEMPORARY} {before} server {{ {listen} {server} }} }}"
        )
        started.append(process := subprocess.Popen([NGINX, "-p", tmp_path, "-c", file]))

        def listens():
            assert process.poll() is None
            with suppress(ConnectionRefusedError), dial(url):
                return url

        return eventually(listens)

    yield nginx
    for process in started:
        process.kill()
        process.wait()


def address(wisp):
    return through(wisp).url.removeprefix("http://")


def test_as_it_comes_nginx_carries_a_held_run_and_its_live_events(shared, nginx):
    wisp, proxy = shared
    front = through(wisp, nginx(f"location / {{ proxy_pass http://{address(wisp)}; }}"))
    proxy.script(hold := Hold("there", first="hello "))
    held = in_background(front.run, "hi", session := front.session())
    hold.wait()
    with watch(front, front.get("/v1/runs", sessionId=session)["runs"][0]["runId"]) as events:
        assert next(event for event in events if event.name == "text.delta").data["text"] == "hello "
        assert not held.done()
        hold.release()
        last = list(events)[-1]
    assert last.name == "run.completed" and last.data == held.result()
    assert last.data["output"]["text"] == "hello there"


def test_nginxs_limits_are_named_and_an_answer_arrives_after_its_timeout(shared, nginx, tmp_path):
    wisp, proxy = shared
    url = nginx(
        f"location / {{ proxy_pass http://{address(wisp)}; proxy_read_timeout 1s; }} access_log access.log;"
    )
    env = {"WISP_URL": url, "WISP_TOKEN": TOKEN}
    refused(wisp.cli("run", "-", input="x" * 2**21, env=env), 1, "413", "client_max_body_size")
    proxy.script(hold := Hold())
    waiting = launch(wisp, "run", "hi", env=env)
    eventually(lambda: " 504 " in (tmp_path / "access.log").read_text())
    run_id = wisp.get("/v1/runs")["runs"][0]["runId"]
    watching = in_background(list, Client(url, TOKEN).events(run_id))
    eventually(lambda: "/events" in (tmp_path / "access.log").read_text())  # that stream has been cut too
    hold.release()
    names = [name for _, name, _ in watching.result()]
    assert names == ["run.queued", "run.started", "text.delta", "run.completed"]
    done = finish(waiting)
    assert (done.returncode, done.stdout, len(proxy.requests)) == (0, "held\n", 1)


def test_a_gateway_that_refuses_streams_still_gives_the_final_event(reused, nginx):
    passing = f"location / {{ proxy_pass http://{address(reused)}; }}"
    client, outcome = Client(nginx(passing + "location ~ /events$ { return 502; }"), TOKEN), reused.run()
    assert list(client.events(outcome["runId"])) == [(None, "run.completed", outcome)]


def test_the_manuals_location_serves_commands_over_https_under_a_prefix(reused, nginx, tmp_path):
    url = nginx(PREFIXED.replace("127.0.0.1:3010", address(reused)), tls=True)
    env = {"WISP_URL": f"{url}/wisp/", "WISP_TOKEN": TOKEN, "SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    outcome = json.loads(reused.cli("run", "-", "--json", input="x" * 2**21, env=env).stdout)
    assert "run.completed" in reused.cli("runs", "events", outcome["runId"], env=env).stdout
    refused(reused.cli("status", "--url", url, env=env), 4, "not a Wisp Runtime (HTTP 404)")


def test_the_manuals_hash_keeps_each_key_on_one_runtime_even_while_that_is_down(shared, start, nginx):
    def send(path, body, key):
        with Wire(url) as wire:
            return wire.send(post(path, body, *[f"X-Session-Key: {key}"] * bool(key))).answer()

    def open_session(key):
        return send("/v1/sessions", {"projectRoot": str(first.project), "externalKey": key}, key)

    first, second = shared[0], start(**REMOTE, remoteHosts=["wisps"])
    upstream = UPSTREAM.replace("10.0.0.1:3010", address(first)).replace("10.0.0.2:3010", address(second))
    assert "10.0." not in upstream
    url = nginx(HASHED, upstream)
    sessions = {key: open_session(key).json["id"] for key in (f"thread-{number}" for number in range(30))}
    for key, session in sessions.items():
        assert send(f"/v1/sessions/{session}/runs", {"input": "hi"}, key).json["status"] == "completed"
    on_second = {session["externalKey"] for session in second.get("/v1/sessions")["sessions"]}
    assert 0 < len(on_second) < len(sessions) and open_session(None).status == 400

    second.kill()
    for key, session in [*sessions.items()] * 2:
        answer = open_session(key)
        assert answer.status == 502 if key in on_second else answer.json["id"] == session


def test_the_client_drives_two_runtimes_through_a_restart_of_one_and_runs_no_key_twice(start, proxy, nginx):
    def answer(exchange):
        """The model asks for its message to be recorded, and then ends the turn."""
        last = exchange.body["messages"][-1]
        if last["role"] == "user":
            exchange.play(call("caller__record", key=re.search(r"thread \S+", last["content"])[0]))
        else:
            exchange.play(hold if len(proxy.requests) <= 2 * len(keys) else "Recorded.")

    @tool(trusted=True)
    def record(key: str) -> str:
        """Record a key."""
        recorded.append(key)
        return "ok"

    def send_all():
        options = {"project": second.project, "tools": [record]}
        return [in_background(client.run, key, session=key, key=key, **options) for key in keys]

    first, second = (start(**REMOTE, remoteHosts=["wisps"]) for _ in range(2))
    upstream = UPSTREAM.replace("10.0.0.1:3010", address(first)).replace("10.0.0.2:3010", address(second))
    client = Client(nginx(HASHED, upstream), TOKEN)
    keys, recorded = [f"thread ☀{number}" for number in range(24)], []
    proxy.default, hold = answer, Hold("Recorded.")

    running = send_all()
    proxy.wait_for_requests(2 * len(keys))
    second.configure(remoteListen=address(second))  # so that it comes back on the same port
    second.kill()
    while_down = send_all()
    second.start()
    hold.release()

    outcomes = [each.result() for each in running]
    assert {outcome.text for outcome in outcomes} == {"Recorded."}
    assert [each.result().run_id for each in while_down] == [outcome.run_id for outcome in outcomes]
    assert sorted(recorded) == sorted(keys)
    on_first, on_second = (wisp.get("/v1/sessions")["sessions"] for wisp in (first, second))
    assert sorted(session["externalKey"] for session in on_first + on_second) == sorted(keys)
    assert 0 < len(on_second) == sum("retryOf" in outcome.document for outcome in outcomes) < len(keys)
    assert list(client.for_session(keys[0]).events(outcomes[0].run_id))[-1][1] == "run.completed"
