"""Traces, read by OpenTelemetry's own packages."""

import socket
from collections import Counter
from importlib import import_module
from importlib.util import find_spec

from tests.support.counterparts import need
from tests.support.proxy import call, calls, error
from tests.support.runtime import eventually

TRACE, ABOVE = "ab" * 16, "cd" * 8
OWN = {"name": "own", "description": "", "inputSchema": {"type": "object"}, "trusted": True}


def require(module):
    need(find_spec("opentelemetry"), "OpenTelemetry's packages are not installed")
    return import_module(module)


def spans_in(collector):
    service = require("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    requests = [service.ExportTraceServiceRequest.FromString(body) for _, _, body in collector.posts]
    return [span for request in requests for span in request.resource_spans[0].scope_spans[0].spans]


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def send(wisp, flags="01", **fields):
    headers = {"traceparent": f"00-{TRACE}-{ABOVE}-{flags}"}
    return wisp.request(
        "POST", f"/v1/sessions/{wisp.session()}/runs", {"input": "hi", **fields}, headers
    ).json


def test_a_run_with_a_child_a_park_and_a_restart_is_one_tree_under_its_callers_span(start, proxy, collector):
    wisp = start(otlpEndpoint=collector.url, env={"OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b"})
    proxy.script(
        error(500), calls(("agent_run", {"task": "t"}), ("caller__own", {})), call("fs_list"), "done"
    )
    parked = send(wisp, tools=[OWN])
    outcome = wisp.restart().post(
        f"/v1/runs/{parked['runId']}/calls/{parked['calls'][0]['id']}", {"error": "no"}
    )
    wisp.stop()

    spans = spans_in(collector)
    names = {span.span_id.hex(): span.name.removesuffix(" scripted") for span in spans}
    assert Counter(
        (names.get(span.parent_span_id.hex(), span.parent_span_id.hex()), names[span.span_id.hex()])
        for span in spans
    ) == {
        (ABOVE, "invoke_agent wisp"): 1,
        ("invoke_agent wisp", "chat"): 4,
        ("invoke_agent wisp", "execute_tool agent_run"): 1,
        ("execute_tool agent_run", "invoke_agent wisp"): 1,
        ("invoke_agent wisp", "execute_tool fs_list"): 1,
        ("invoke_agent wisp", "execute_tool caller__own"): 1,
        ("invoke_agent wisp", "wait caller"): 1,
    }
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert [span.name for span in spans if span.status.code] == ["execute_tool caller__own"]
    root, chats = spans[-1], [attributes(span) for span in spans if span.name.startswith("chat ")]
    assert all(
        root.start_time_unix_nano <= span.start_time_unix_nano <= root.end_time_unix_nano for span in spans
    )
    assert sum(each["gen_ai.usage.input_tokens"] for each in chats) == outcome["usage"]["inputTokens"]
    assert chats[0]["wisp.request.attempts"] == 2
    assert {(path, headers["x-key"]) for path, headers, _ in collector.posts} == {("/v1/traces", "a b")}

    modules = "_incubating.attributes.gen_ai", "attributes.error", "attributes.server"
    gen_ai, *others = (require(f"opentelemetry.semconv.{name}_attributes") for name in modules)
    known = {
        value for module in (gen_ai, *others) for value in vars(module).values() if isinstance(value, str)
    }
    for each in map(attributes, spans):
        assert {name for name in each if not name.startswith("wisp.")} <= known
        assert gen_ai.GenAiOperationNameValues(each.get(gen_ai.GEN_AI_OPERATION_NAME, "chat"))
        assert gen_ai.GenAiProviderNameValues(each.get(gen_ai.GEN_AI_PROVIDER_NAME, "openai"))


def test_an_unsampled_run_is_not_sent_and_headers_go_only_to_their_own_collector(start, collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/other",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=secret",
    }
    wisp = start(otlpEndpoint=collector.url, env=env)
    send(wisp, flags="00")
    own = send(wisp, flags="nonsense")
    eventually(lambda: collector.posts)
    wisp.stop()
    assert {attributes(span)["wisp.run.id"] for span in spans_in(collector)} == {own["runId"]}
    assert all(span.trace_id.hex() != TRACE for span in spans_in(collector))
    assert not any("x-key" in headers for _, headers, _ in collector.posts)


def test_a_collector_that_never_answers_holds_up_neither_a_run_nor_the_stop(start):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        wisp = start(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        wisp.run()
        with silent.accept()[0]:
            assert wisp.run()["status"] == "completed" and wisp.stop() == 0


def test_nothing_is_sent_where_opentelemetry_is_switched_off(start, collector):
    wisp = start(env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SDK_DISABLED": "true"})
    wisp.run()
    assert wisp.stop() == 0 and not collector.posts
