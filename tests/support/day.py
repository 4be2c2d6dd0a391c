"""A scripted day in the life of a Runtime, on a Disk. It can be stopped at any moment, and resumed from it.

A day is a list of steps, each of which a caller can repeat until it is answered. `World` is all that is
known outside the Runtime. A World and an Image of the disk make a Moment.
"""

import copy
import http.client
import re
import signal
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tests.support import old_homes, promises
from tests.support.disk import Disk, Image
from tests.support.proxy import calls, overflow
from tests.support.receiver import RUN_EVENTS
from tests.support.runtime import PATIENCE, TOKEN, Runtime, eventually

SUMMARY = "THE SUMMARY"
NEVER_RAN = "did not run, because the Run was interrupted"  # the model makes such calls again
DELETED_WORDS = b"Nothing here."  # in the Session that the day deletes

# The folder that a command changes and an undo restores. It has enough files for the record to use `syncfs`.
NOTES = {f"note{number}": f"the owner's note {number}" for number in range(20)}
REWRITE = (
    "cd notes; echo new > note0; rm note1; mv note2 moved; rm note3; mkdir note3; echo new > note3/inside"
)


class Failed(Exception):
    """The Runtime has said that it cannot write, or has exited."""


@dataclass
class World:
    done: list = field(default_factory=list)  # the names of the steps that were answered
    config: str | None = None
    webhook: tuple = (None, None)  # its id and secret
    outcomes: dict = field(default_factory=dict)  # by Run, all that anyone has seen
    completed: dict = field(default_factory=dict)  # by key
    parked: dict = field(default_factory=dict)  # by confirmation, the Run, until a decision is sent
    decisions: dict = field(default_factory=dict)  # by call's number, those that were sent
    settled: set = field(default_factory=set)  # the confirmations whose decision was answered
    deliveries: list = field(default_factory=list)
    commands: str = ""  # what shell commands have written, to a file that is not on the disk


class Moment(NamedTuple):
    image: Image
    world: World


class Day:
    """Use it in a `with`. With `old_format` it begins in such a home, and otherwise with `wisp init`."""

    def __init__(self, folder, proxy, receiver, old_format=None):
        self.project, self._commands = folder / "disk/project", folder / "commands"
        self.project.mkdir(parents=True)
        (self.project / "edited").write_text("END")
        self._notes = self.project / "notes"
        self._notes.mkdir()
        for name, text in NOTES.items():
            (self._notes / name).write_text(text)
        self.wisp = wisp = Runtime(folder, self.project)
        wisp.home = folder / "disk/state/wisp"
        if old_format:
            old_homes.unpack(old_format, wisp.home, self.project, proxy)
            wisp.configure()
            self.steps = [self.start, self.subscribe, self.write_rules, self.use_tools, self.approve_and_deny]
            self.steps += [self.continue_old_turn, self.compact, self.delete_session, self.delete_connector]
            self.steps += [self.stop]
        else:
            self.steps = [self.init, self.start, self.subscribe, self.write_rules, self.use_tools]
            self.steps += [self.write_by_shell, self.undo]
        self.disk = Disk(folder / "disk", folder)
        settings = {
            "HOME": wisp.home,
            "AGENT_TOKEN": TOKEN,
            "PORT": 0,
            "PROXY_URL": proxy.url,
            "BASH_SANDBOX": "off",
            "CONFIRMATION_MODES": '["policy", "interactive"]',
            "IDEMPOTENCY_TTL_MS": old_homes.FOR_EVER,
        }
        env = self.disk.env | {f"WISP_{name}": value for name, value in settings.items()}
        wisp.env |= {name: str(value) for name, value in env.items()}
        wisp.env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling would be most of each start
        self.world, self.is_full = World(), False
        self._receiver, self._numbers = receiver, count(1)
        proxy.default = self._model
        self.dawn = Moment(self.disk.image(), World())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wisp.kill()
        self.disk.__exit__()

    # Stopping and resuming.

    def now(self):
        if "write_by_shell" not in self.world.done:
            self._write_out_the_notes()
        world = copy.deepcopy(self.world)
        world.deliveries, world.commands = list(self._receiver.deliveries), self._commands.read_text()
        return Moment(self.disk.image(), world)

    def go_to(self, moment):
        """Put the disk and the world back, with no Runtime running."""
        self.wisp.kill()
        self.disk.restore(moment.image)
        self.world, self.is_full = copy.deepcopy(moment.world), False
        self._receiver.id, self._receiver.secret = self.world.webhook
        self._receiver.deliveries = list(self.world.deliveries)
        self._commands.write_text(self.world.commands)

    def remaining(self):
        return [step for step in self.steps if step.__name__ not in self.world.done]

    def take(self, step):
        """Raises Failed."""
        step()
        self.world.done.append(step.__name__)

    def restart(self):
        """Start, and check what was known before."""
        for step in self.remaining():
            if step == self.init:
                self.take(step)
        self.start()
        self.world.done.append("start")
        self.check_nothing_is_lost()

    def finish(self):
        for step in self.remaining():
            if step != self.stop:
                self.take(step)
        self.check_nothing_is_lost()
        self.check_the_whole_day()

    # The steps.

    def init(self):
        ran = self.wisp.cli("init")
        assert "Traceback" not in ran.stderr, ran.stderr
        if ran.returncode and "exists already" not in ran.stderr:
            raise Failed(ran.stderr)
        if not ran.returncode:
            self.world.config = (self.wisp.home / "runtime.json").read_text()

    def start(self):
        try:
            self.wisp.start()
        except (AssertionError, OSError, http.client.HTTPException):
            code = self.wisp.process.wait(PATIENCE)
            raise Failed(f"exit {code}: {self.wisp.log[-500:]}") from None

    def subscribe(self):
        for unanswered in self.wisp.get("/v1/webhooks")["webhooks"]:
            self._send("DELETE", f"/v1/webhooks/{unanswered['id']}")
        body = {"url": self._receiver.url, "events": [*RUN_EVENTS, "confirmation.required"]}
        added = self._send("POST", "/v1/webhooks", body)
        self.world.webhook = self._receiver.id, self._receiver.secret = added["id"], added["secret"]

    def write_rules(self):
        for tool, decision in ("fs_write", "allow"), ("fs_edit", "allow"), ("bash_run", "ask"):
            rule = {"tool": tool, "decision": decision, "projectRoot": str(self.project)}
            self._send("POST", "/v1/permissions/rule", rule)

    def use_tools(self):
        self._turn("tools", "new")

    def approve_and_deny(self):
        self._turn("asks", "new")

    def write_by_shell(self):
        self._turn("shell", "new")
        self._write_out_the_notes()

    def _write_out_the_notes(self):
        """The worst case for their earlier bytes: what a command writes reaches the disk at once."""
        for path in (self._notes, *self._notes.rglob("*")):
            self.disk.sync(path)

    def undo(self):
        """It names the folder, since what is found after a crash is unpinned."""
        path = f"/v1/runs/{self.world.completed['shell']['runId']}/undo"
        assert self._send("POST", path, {"paths": ["."]})["conflicts"] == []

    def continue_old_turn(self):
        self._turn("live", "crashed")

    def compact(self):
        self._turn("compact", "long")

    def delete_session(self):
        if session := self._send("POST", "/v1/sessions", {"externalKey": "done"}, gone=410):
            self._send("DELETE", f"/v1/sessions/{session['id']}")

    def delete_connector(self):
        self._send("DELETE", "/v1/connectors/notes", gone=404)

    def stop(self):
        assert self.wisp.stop(signal.SIGTERM) == 0

    def _send(self, method, path, body=None, gone=None):
        answer = self.wisp.request(method, path, body)
        if answer.status == 507 or (answer.status == 409 and answer.json["code"] == "restore_failed"):
            raise Failed(answer.data)
        assert answer.status < 300 or answer.status == gone, answer
        return answer.json if answer.data and answer.status != gone else None

    def _ask(self, key, session_id):
        body = {"input": key, "idempotencyKey": key}
        body |= {"confirmationMode": "interactive"} if key in ("asks", "shell") else {}
        return self._send("POST", f"/v1/sessions/{session_id}/runs", body)

    def _turn(self, key, external_key):
        world = self.world
        session = self._send(
            "POST", "/v1/sessions", {"projectRoot": str(self.project), "externalKey": external_key}
        )
        run = self._ask(key, session["id"])
        while run["status"] == "parked":
            world.parked = {each["id"]: run["runId"] for each in run["confirmations"]}
            self._wait_until_sent()
            asked = run["confirmations"][0]
            verdict, number = re.search(r"(approve|deny) (\d+)", asked["args"]["command"]).groups()
            world.decisions[number] = verdict
            del world.parked[asked["id"]]
            path = f"/v1/runs/{run['runId']}/confirmations/{asked['id']}"
            run = self._send("POST", path, {"decision": verdict})
            world.settled.add(asked["id"])
        if run["status"] != "completed":
            assert run["failure"]["reason"] == "internal", run
            raise Failed(run)  # which the disk may never take
        assert world.completed.setdefault(key, run) == run
        world.outcomes[run["runId"]] = run
        self._wait_until_sent()

    def _wait_until_sent(self):
        """So that no two commits race, and each day has the same syncs in the same order."""
        eventually(lambda: self.is_full or not self._receiver.listed(self.wisp)["pending"])

    def _model(self, exchange):
        """Every call that it ever makes has its own number, and leaves that behind if it acts."""
        messages = exchange.body["messages"]
        if messages[0]["content"].startswith("Summarise"):
            return exchange.play(SUMMARY)
        opening = max(index for index, message in enumerate(messages) if message["role"] == "user")
        key = messages[opening]["content"].rpartition("\n")[2]
        one, two = next(self._numbers), next(self._numbers)
        if key == "compact" and SUMMARY not in str(messages):
            return exchange.play(overflow)
        results = [message["content"] for message in messages[opening:] if message["role"] == "tool"]
        if key not in ("tools", "asks", "shell") or not all(NEVER_RAN in result for result in results):
            return exchange.play(f"answer {one} to {key}")
        if key == "tools":
            write = {"path": "new/folder/written", "content": f"tools {one}\nEND"}
            edit = {"path": "edited", "old": "END", "new": f"tools {two}\nEND"}
            return exchange.play(calls(("fs_write", write), ("fs_edit", edit)))
        if key == "shell":
            command = f"{REWRITE}; echo shell {one} >> {self._commands} # approve {one}"
            return exchange.play(calls(("bash_run", {"command": command})))
        commands = [
            {"command": f"echo asks {number} >> {self._commands} # {verdict} {number}"}
            for verdict, number in (("approve", one), ("deny", two))
        ]
        return exchange.play(calls(*[("bash_run", command) for command in commands]))

    # The checks.

    def check_nothing_is_lost(self):
        """What this reads has been seen by a caller too, so it must last from now on."""
        wisp, world = self.wisp, self.world
        if world.config:
            assert (wisp.home / "runtime.json").read_text() == world.config
        if "subscribe" in world.done:
            assert [each["id"] for each in wisp.get("/v1/webhooks")["webhooks"]] == [world.webhook[0]]
        sessions = {each["externalKey"]: each["id"] for each in wisp.get("/v1/sessions")["sessions"]}
        if self.delete_session in self.steps and "done" not in sessions:
            world.done.append("delete_session")
        if self.delete_connector in self.steps and not wisp.get("/v1/connectors")["connectors"]:
            world.done.append("delete_connector")
        if "delete_session" in world.done:
            assert wisp.request("POST", "/v1/sessions", {"externalKey": "done"}).status == 410
        if "delete_connector" in world.done:
            assert not wisp.get("/v1/connectors")["connectors"]
        notes = {path.name: path.is_file() and path.read_text() for path in self._notes.iterdir()}
        kept = {blob.read_text() for blob in wisp.home.glob("changes/*/*")}
        assert {*NOTES.values()} <= {*notes.values(), *kept}
        if "undo" in world.done:
            assert notes == NOTES

        announced = [each.data for each in self._receiver.deliveries if each.type in RUN_EVENTS]
        runs = promises.check_outcomes(wisp, [*world.outcomes.values(), *announced])
        ended = [run for run in runs.values() if run["status"] != "parked"]
        assert all(run["status"] in ("completed", "failed") for run in ended)
        world.outcomes |= {run["runId"]: run for run in ended if run["sessionId"] != sessions.get("done")}

        waiting = {each["id"]: id for id, run in runs.items() for each in run.get("confirmations", ())}
        assert world.parked.items() <= waiting.items() and not world.settled & waiting.keys()
        promises.check_audit(wisp)

    def check_the_whole_day(self):
        wisp, world = self.wisp, self.world
        runs = promises.check_outcomes(wisp, world.outcomes.values())
        for key, outcome in world.completed.items():
            assert self._ask(key, outcome["sessionId"]) == outcome
        new = {id: run for id, run in runs.items() if run["createdAt"] > self._subscribed_at()}
        ours = {*new, *(run.get("retryOf") for run in new.values())}
        everything = promises.messages(wisp)
        promises.check_history(said := [m for m in everything if m["runId"] in ours], world.completed)

        files = [self.project / "edited", *self.project.glob("new/folder/written")]
        assert all(file.read_text().endswith("END") for file in files)
        effects = re.findall(r"(\w+) (\d+)", "".join(f.read_text() + "\n" for f in [*files, self._commands]))
        rows = [row for row in promises.check_audit(wisp) if row["runId"] in ours]
        assert any(row["tool"] == "undo" and row["ok"] for row in rows) == (self.undo in self.steps)
        rows = [row for row in rows if row["tool"] != "undo"]
        promises.check_calls(effects, rows, said, runs, world.completed)
        assert all(world.decisions.get(number) == "approve" for key, number in effects if key == "asks")

        parks = promises.check_deliveries(self._receiver.wait_until_sent(wisp), new)
        assert world.settled <= {each["id"] for park in parks for each in park["confirmations"]}
        if "delete_session" in world.done:
            assert len(everything) - len(said) == 8  # the old messages of the Session that was compacted
            assert not [file for file in wisp.home.glob("wisp.db*") if DELETED_WORDS in file.read_bytes()]

    def _subscribed_at(self):
        return self._receiver.listed(self.wisp)["createdAt"]
