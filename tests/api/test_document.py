"""The OpenAPI document against itself, against the source, and against the CLI."""

import ast
import re
import shlex
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from jsonschema import Draft202012Validator

from tests.support.document import DOCUMENT, EVENTS, check_answer, check_request, resolve, validate
from tests.support.mcp import scripted
from tests.support.runtime import CHECKOUT, TOKEN, Answer
from wisp.cli.main import COMMANDS
from wisp.failures import Reason
from wisp.records.rules import Decision
from wisp.records.runs import Status
from wisp.records.states import State

SCHEMAS = DOCUMENT["components"]["schemas"]
OPERATIONS = {spec["operationId"]: spec for item in DOCUMENT["paths"].values() for spec in item.values()}


def literal_arguments(function):
    """The leading constant arguments of every call to `function` in the source."""
    for path in (CHECKOUT / "wisp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(function):
                yield [argument.value for argument in node.args[:2] if isinstance(argument, ast.Constant)]


def test_the_runtime_serves_the_document(reused):
    assert reused.get("/v1/openapi.json") == DOCUMENT


def test_every_schema_is_valid_and_described_and_its_examples_fit_it():
    for name, schema in SCHEMAS.items():
        Draft202012Validator.check_schema(schema)
        assert schema["description"], name
        for example in schema.get("examples", ()):
            validate(example, schema)


def test_every_operation_is_described_and_every_body_and_event_has_an_example():
    for name, spec in OPERATIONS.items():
        assert spec["summary"] and spec["description"] and spec["tags"], name
        if "application/json" in spec.get("requestBody", {}).get("content", ()):
            assert resolve(spec["requestBody"]["content"]["application/json"]["schema"])["examples"], name
    assert all(resolve(schema)["examples"] for schema in EVENTS.values())


def test_every_error_in_the_source_is_documented_under_its_status():
    refusals = {tuple(arguments) for arguments in literal_arguments("Refusal")}
    assert (409, "queue_full") in refusals
    for status, code in refusals:
        answers = [spec["responses"].get(str(status)) for spec in OPERATIONS.values()]
        assert f"{status} `{code}`" in DOCUMENT["info"]["description"] or any(
            f"`{code}`" in resolve(answer)["description"] for answer in answers if answer
        ), code


def test_the_documented_events_are_those_in_the_source():
    calls = literal_arguments(("Event", "_event", "_with_content"))
    emitted = {arguments[0] for arguments in calls if arguments and isinstance(arguments[0], str)}
    assert EVENTS.keys() == emitted | {"gap", "run.completed", "run.failed", "run.cancelled"}


def test_the_documented_enums_are_those_in_the_source():
    assert set(SCHEMAS["Failure"]["properties"]["reason"]["enum"]) == set(Reason)
    assert set(SCHEMAS["Health"]["properties"]["status"]["enum"]) == set(State)
    assert set(SCHEMAS["RunStatus"]["enum"]) == set(Status)
    assert set(SCHEMAS["Decision"]["enum"]) == set(Decision)


class Recorder(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with closing(self.server.runtime.connect()) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            answer = Answer(response.status, response.headers, response.read())
        self.server.seen.append((self.command, self.path, body, answer))
        self.send_response_only(answer.status)
        self.send_header("Content-Type", answer.headers.get("content-type", "text/plain"))
        self.end_headers()
        self.wfile.write(answer.data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay


@pytest.fixture
def relay(wisp):
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.runtime, server.seen = wisp, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_every_request_of_every_client_command_is_in_the_document(wisp, relay, project):
    through = {"WISP_URL": f"http://127.0.0.1:{relay.server_port}", "WISP_TOKEN": TOKEN}
    tried = set()

    def cli(*args, input=None):
        before = len(relay.seen)
        done = wisp.cli(*args, input=input, env=through | {"HOME": str(project.parent)})
        assert len(relay.seen) > before and (done.returncode == 0 or args[0] == "doctor"), done
        tried.add(args[0])
        return done.stdout.strip()

    (skill := project / ".agents/skills/greet").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nGreet $ARGUMENTS.")
    (project / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    (project.parent / "there").mkdir()
    server = scripted(project)

    session = cli("sessions", "create", "--project", project, "--key", "k", "--title", "t")
    cli("run", "hi", "--key", "k", "--model", "m", "--file", "a.png", "--file", skill / "SKILL.md")
    cli("run", "--continue", "--skill", "greet", "Ann")
    run = cli("run", session, "hi", "--detach")
    cli(
        "connectors",
        "add",
        "demo",
        "--stdio",
        shlex.join([server["command"], *server["args"]]),
        "--env",
        "A=b",
    )
    cli("connectors", "add", "web", "--http", through["WISP_URL"], "--header", "A: b")
    cli("connectors", "remove", "web")
    webhook = cli("webhooks", "add", through["WISP_URL"], "--event", "run.failed", "--project", ".").split()[
        1
    ]
    cli("webhooks", "list")
    cli("webhooks", "remove", webhook)
    cli(
        "tokens",
        "create",
        "ci",
        "--scope",
        "run",
        "--project",
        ".",
        "--daily-tokens",
        "9",
        "--expires",
        "2999-01-01",
    )
    cli("login", "--api-key-stdin", input="sk-test\n")
    for line in f"""status
        models
        confirm
        runs events {run}
        runs show {run}
        diff {run}
        undo {run}
        redo {run}
        runs list {session} --status completed --limit 900
        sessions list --origin cli --project .
        sessions show {session}
        sessions fork {session} --before {run} --instructions Hush --metadata a=b
        sessions list --order updated
        files put {session} a.png in/a.png
        files get {session} in/a.png b.png
        cancel {session}
        cancel {run}
        tokens rotate ci --grace 5
        tokens enable ci
        tokens list
        tokens revoke ci
        usage --group-by model --since 2026-01-01 --until 2999-01-01
        skills list
        projects set --memory on --network off
        projects show
        projects move . {project.parent / "there"}
        projects move {project.parent / "there"} .
        connectors enable demo --project .
        connectors trust demo
        connectors list
        permissions allow-connector demo --all --project .
        permissions set fs_write deny
        permissions set fs_edit allow --arg path=a --trusted-only
        permissions get --project .
        doctor
        connectors disable demo --project .
        audit {session} --limit 3
        audit --verify
        backup ../backup.tar
        attestation --refresh
        logout
        sessions delete {session}""".splitlines():
        cli(*line.split())
    on_a_home = {"up", "stop", "restart", "use", "config", "serve", "init", "install", "uninstall"}
    checked_elsewhere = {"acp", "mcp"}  # in tests/acp and tests/cli
    assert COMMANDS.keys() - tried == on_a_home | {"restore"} | checked_elsewhere

    for method, target, body, answer in relay.seen:
        check_request(method, target, body)
        check_answer(method, target, answer)


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("PUT", "/v1/runs", b""),
        ("GET", "/v1/runs?a=1", b""),
        ("POST", "/v1/sessions", b""),
        ("GET", "/v1/skills", b""),
    ],
)
def test_the_check_of_requests_can_fail(method, target, body):
    with pytest.raises(AssertionError):
        check_request(method, target, body)


def test_every_route_behind_a_token_refuses_a_field_that_it_does_not_know(wisp):
    outcome = wisp.run()
    webhook = wisp.post("/v1/webhooks", {"url": wisp.url, "events": ["run.failed"]})
    wisp.post("/v1/connectors", {"name": "known", "url": wisp.url})
    ids = {"sessions": outcome["sessionId"], "runs": outcome["runId"], "webhooks": webhook["id"]}
    ignored = {}
    for template, item in DOCUMENT["paths"].items():
        path = re.sub(r"\{\w+\}", ids.get(template.split("/")[2], "known"), template)
        for method, spec in item.items():
            if spec.get("security") == [] or spec["operationId"] == "put_file":  # its body has no fields
                continue
            required = [each for each in map(resolve, spec.get("parameters", [])) if each.get("required")]
            query = {each["name"]: wisp.project for each in required if each["in"] == "query"}
            answer = wisp.request(method.upper(), path, {"stray": "x"}, **query)
            if answer.status != 400 or answer.json["code"] != "invalid_request":
                ignored[spec["operationId"]] = answer.data
    assert ignored == {}
