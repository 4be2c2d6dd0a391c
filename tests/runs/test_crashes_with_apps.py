"""Apps use their own tools, steer, fork and have sub-agents, while they and the Runtime are killed at random.

CRASH_KILLS and CRASH_SEED set the length and the seed.
"""

import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.runs.test_crashes import KILLS, SEED
from tests.support import promises
from tests.support.proxy import call, calls
from tests.support.runtime import CHECKOUT, PATIENCE, environment, eventually

APPS = ("a", "b")


def agent(exchange):
    """Each effect is asked for once, and bears the name of its message."""
    last = exchange.body["messages"][-1]
    kind, _, key = last["content"].rpartition("\n")[2].partition(" ")
    if (last["role"], kind) == ("user", "main"):
        children = [("agent_run", {"task": f"child {key}/{number}"}) for number in range(2)]
        exchange.play(calls(("caller__note", {"text": f"note {key}"}), *children))
    elif (last["role"], kind) == ("user", "child"):
        exchange.play(call("bash_run", command=f"echo child {key} >> effects"))
    else:
        exchange.play("answer")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


@pytest.mark.timeout(120 + 5 * KILLS)
def test_no_function_or_child_runs_twice_and_each_message_is_answered_once(start, proxy, project, tmp_path):
    rng, proxy.default = random.Random(SEED), agent
    wisp = start(bashSandbox="off", shutdownDrainTimeoutMs=20, logLevel="info")
    wisp.rule("bash_run", trustedOnly=False)

    def launch(name):
        command = [sys.executable, CHECKOUT / "tests/support/crash_app.py", name]
        return subprocess.Popen(command, cwd=project, env=environment(WISP_HOME=str(wisp.home)))

    apps = {name: launch(name) for name in APPS}
    try:
        eventually(lambda: proxy.requests)
        for _ in range(KILLS):
            time.sleep(rng.uniform(0, 0.7))
            if name := rng.choice([*APPS, None, None, None]):
                apps[name].kill()
                assert apps[name].wait() == -signal.SIGKILL
                apps[name] = launch(name)
            else:
                wisp.stop(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
                wisp.start(state=None)
        (tmp_path / "stop").touch()
        assert [app.wait(4 * PATIENCE) for app in apps.values()] == [0, 0]
    finally:
        for app in apps.values():
            app.kill()
            app.wait()

    effects = lines(tmp_path / "effects") + lines(project / "effects")
    assert len(set(effects)) == len(effects)
    runs = wisp.everything("/v1/runs", "runs")
    children = [
        each for run in runs for each in wisp.everything("/v1/sessions", "sessions", parentRunId=run["runId"])
    ]
    tasks = Counter(wisp.history(child["id"])[0][1] for child in children if wisp.history(child["id"]))
    assert len(children) == len(tasks) and {each for each in effects if "child" in each} <= tasks.keys()

    figures = Counter(kills=KILLS, seed=SEED, runs=len(runs), children=len(children), effects=len(effects))
    for name in APPS:
        rounds = [json.loads(line) for line in lines(tmp_path / f"finished-{name}")]
        for number, (main, steer) in enumerate(rounds):
            history = wisp.history(main["sessionId"])
            said = [text for role, text in history if role != "tool" and text]
            # A fork holds the rounds before it, and each of them as its source did.
            expected = []
            for earlier in range(number // 6 * 6, min(number // 2 * 2 + 2, len(rounds))):
                between = [] if "joined" in rounds[earlier][1] else ["answer"]
                expected += [f"main {name}/{earlier}", *between, f"steer {name}/{earlier}", "answer"]
            assert said == expected
            assert steer.get("joined", main["runId"]) == main["runId"]
            was_noted = any(each["name"] == "caller__note" and each["ok"] for each in main["toolCalls"])
            assert was_noted <= (f"note {name}/{number}" in effects)
            figures.update(rounds=1, joined="joined" in steer)
    promises.check_audit(wisp)
    assert any(run["status"] == "failed" for run in runs), "no kill ever met a Run"
    assert children and effects
    print(json.dumps(figures))
