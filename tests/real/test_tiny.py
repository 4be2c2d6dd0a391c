"""A real model, SmolLM2, behind a real Runtime. It answers at temperature 0, so its words repeat."""

import os
import signal
import subprocess
import sys

import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.hub import TOOLS_TEMPLATE, children
from tests.support.proxy import call
from tests.support.runtime import TOKEN, eventually
from tests.support.tiny import fetch_weights
from wisp import config, home
from wisp.proxy.local import model as local

pytestmark = pytest.mark.timeout(300)

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module", autouse=True)
def weights():
    return fetch_weights()


def test_the_first_steps_print_the_models_answer(prepare):
    wisp = prepare()
    (wisp.home / "runtime.json").unlink()
    try:
        up = wisp.cli("up", "--local", "tiny", env={"WISP_PORT": "0"})
        assert up.returncode == 0 and "too small" in up.stderr
        assert "no tools" in wisp.cli("models").stdout
        assert "Paris" in wisp.cli("run", QUESTION).stdout
    finally:
        wisp.cli("stop")


def test_a_session_goes_on_across_runs_and_the_death_of_the_model(start):
    wisp = start(proxyUrl=None, localModel="tiny", modelParams={"max_tokens": 24})
    session = wisp.session()
    first = wisp.run(QUESTION, session)
    assert "Paris" in first["output"]["text"] and first["model"] == "SmolLM2-135M-Instruct"

    [model] = children(wisp.process.pid, "local.server")
    os.kill(int(model.name), signal.SIGKILL)
    eventually(lambda: "state=proxy_failed" in wisp.log)
    wisp.wait_for("ready")

    second = wisp.run("Which river flows through that city?", session)
    assert "Seine" in second["output"]["text"]
    assert second["usage"]["inputTokens"] > first["usage"]["totalTokens"]
    assert "hello" in wisp.run("hello")["output"]["text"].lower()
    assert "France" not in wisp.log

    [model] = children(wisp.process.pid, "local.server")
    wisp.kill()
    eventually(lambda: not model.exists())


def test_a_file_that_does_not_load_is_proxy_failed_with_its_cause(start, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    wisp = start("proxy_failed", proxyUrl=None, localModel=str(tmp_path / "page.gguf"))
    assert "not a GGUF file" in wisp.cli("status").stderr
    assert "not a GGUF file" in wisp.run()["failure"]["message"]


@pytest.mark.parametrize("served_by", ["chat", "responses", "messages"])
def test_the_model_calls_a_tool_and_answers_from_its_result(
    wisp, proxy, project, weights, tmp_path, served_by
):
    # The template leaves out what may vary (the system prompt, time stamps, the tool's description), so
    # that the model always reads the same words.
    template = (
        TOOLS_TEMPLATE.replace("messages[0].content if has_system else ", "")
        .replace("(m.content or '')", "(m.content or '').split('/>\\n')[-1]")
        .replace("- t | tojson -", "- t.function.name -")
    )
    rewrite = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", "--force", "--chat-template", template]
    subprocess.run([*rewrite, weights, tmp_path / "tools.gguf"], check=True)
    for tool in ("fs_list", "fs_glob", "fs_grep", "fs_write", "fs_edit", "bash_run", "skill_load"):
        wisp.rule(tool, "deny")
    for name, word in (("cat", "apple"), ("dog", "river"), ("fox", "lantern")):
        (project / f"{name}.txt").write_text(word)

    # So small a model calls a tool only after it has seen that done.
    session = wisp.session()
    for name, word in (("cat", "apple"), ("dog", "river")):
        proxy.script(call("fs_read", path=f"{name}.txt"), f"It says {word}.")
        wisp.run(f"Read {name}.txt", session)
    params = {"max_output_tokens" if served_by == "responses" else "max_tokens": 60, "temperature": 0}
    wisp.restart(
        proxyUrl=None, localModel=str(tmp_path / "tools.gguf"), modelParams=params, proxyApi=served_by
    )
    outcome = wisp.run("Read fox.txt", session)

    assert [(made["name"], made["ok"]) for made in outcome["toolCalls"]] == [("fs_read", True)]
    assert "lantern" in outcome["output"]["text"] and outcome["usage"]["cachedInputTokens"]


def test_the_models_own_overflow_error_leads_to_compaction(wisp, proxy):
    session = wisp.session()
    for day in range(6):
        proxy.script("The ferry leaves the north pier at dawn and comes back before the evening tide. " * 3)
        wisp.run(f"What happens on day {day} of the trip?", session)
    values = {"agentToken": TOKEN, "localModel": "tiny", "contextWindowTokens": 512}
    small = local.LocalModel(config.build(values, home.Location("unused", "unused")))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(small.serve()) as served:
        wisp.env["WISP_API_KEY"] = served.key
        wisp.restart(proxyUrl=served.url, contextWindowTokens=100_000, modelParams={"max_tokens": 12})
        outcome = wisp.run(QUESTION, session)

    assert outcome["status"] == "completed" and outcome["output"]["text"]
    assert wisp.log.index("reason=context_overflow") < wisp.log.index("run.compacted")
    assert len(wisp.history(session)) == 14 and "ferry" not in wisp.log
