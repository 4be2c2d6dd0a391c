"""Why a Run's calls were refused, and the commands that would allow them."""

import glob
import os
from contextlib import suppress
from typing import Any

from wisp.cli.arguments import as_options
from wisp.cli.rules import find_connector_tool, is_narrowed, rules_covering, rules_of
from wisp.cli.terminal.output import shell_word
from wisp.client.api import Client
from wisp.client.errors import ApiError, ClientError
from wisp.records.rules import Decision, Rule
from wisp.text.jsontext import Json
from wisp.text.review import describe_taint

_MAX_CALLS = 3  # of one tool, for which a command is given
_MAX_MESSAGES = 500  # from the end of history, in which their arguments are looked for
_AGAIN = "'Make the refused call again.'"
_FROM_THE_MODEL = "The model chose the values after --arg, perhaps on a stranger's word: read them first."
_LEFT_FREE = (
    "Arguments that this call left out stay free: name each that picks a recipient, as in --arg cc:=null."
)
_FOR_THE_OWNER = "These commands are for the owner, and not for a Service Token."


def was_refused(call: Any) -> bool:
    if "confirmation" in call:
        return "deny" in (call["decision"], call["confirmation"]["decision"])
    return bool(call["decision"] != "allow")


def explain_refusals(client: Client, outcome: Any, root: str) -> list[str]:
    if not (refused := [call for call in outcome["toolCalls"] if was_refused(call)]):
        return []
    advice = _Advice(client, outcome, root)
    one_of_each = {(c["name"], c["decision"], "confirmation" in c): c for c in refused}
    explained = list(dict.fromkeys(map(advice.explain, one_of_each.values())))
    return explained + ([_FOR_THE_OWNER] if advice.is_for_a_token and "wisp " in "".join(explained) else [])


class _Advice:
    def __init__(self, client: Client, outcome: Any, root: str) -> None:
        self._client = client
        self._outcome = outcome
        self._root = root
        self._project = f"--project {shell_word(root)}"
        self._taint: Json | None = None
        self._made: list[Json] = []  # the Run's calls, as history has them
        self._rules: list[Rule] = []
        self.is_for_a_token = False
        try:
            path = f"/v1/sessions/{outcome['sessionId']}"
            self._taint = client.call("GET", path).get("taintedBy")
            latest = client.get_all(f"{path}/history", "messages", _MAX_MESSAGES, order="desc")["messages"]
            own = [message for message in reversed(latest) if message["runId"] == outcome["runId"]]
            self._made = [call for message in own for call in message.get("toolCalls", ())]
            self._rules = rules_of(client.call("GET", "/v1/permissions")["rules"])
        except ClientError as error:  # neither a token's limits nor a Runtime's stop must hide the outcome
            self.is_for_a_token = isinstance(error, ApiError) and error.status == 403

    def explain(self, call: Any) -> str:
        tool = call["name"]
        if tool == "unknown":
            return "The model called a tool that does not exist."
        if call["decision"] == "deny":
            return self._explain_deny(tool)
        if "confirmation" in call:
            return f"{tool} was denied by {call['confirmation']['by']}."
        if {"code": "taint_refused", "name": tool} in self._outcome["warnings"]:
            return self._explain_taint(tool)
        if options := self._options(tool):
            commands = [f"To allow it: {self._allow(tool, each)}" for each in options]
            wider = "Leave one out to allow any value."
            return "\n".join([f"{tool} was refused. {self._caution(tool)} {wider}", *commands])
        if is_narrowed(tool, self._rules, self._root):  # a plain `allow` would undo the narrowing
            return f"{tool} was refused: its Rule is only for some arguments. To be asked: {self._ask()}"
        return f"{tool} was refused. To allow it: wisp permissions set {tool} allow {self._project}"

    def _explain_deny(self, tool: str) -> str:
        for rule in rules_covering(tool, self._rules, self._root):
            if rule.decision is Decision.DENY:
                command = f"wisp permissions set {shell_word(rule.tool)} default"
                scope = f" {self._project}" if rule.project_root else ""
                return f"{tool} was refused by a deny Rule. To remove that: {command}{scope}"
        return f"{tool} was refused by a deny Rule. To see it: wisp permissions get {self._project}"

    def _explain_taint(self, tool: str) -> str:
        options, again = self._options(tool), f"wisp run {self._outcome['sessionId']} {_AGAIN}"
        ways = {
            "To see the call and decide:": [self._ask()],
            "To allow it once:": [f"{again} --grant {tool} {each}" for each in options],
            "To allow these values from now on:": [self._allow(tool, each) for each in options],
            **self._ways_to_vouch(),
            "To let any stranger's text use the tool here:": [self._allow(tool, "--even-if-tainted")],
        }
        source = describe_taint(self._taint or {"kind": "unknown", "name": ""})
        lines = [f"{tool} was refused, because the Session has seen {source}."]
        lines += [self._caution(tool)] if options else []
        for purpose, commands in ways.items():
            lines += [purpose, *(f"  {command}" for command in commands)] if commands else []
        return "\n".join(lines)

    def _ways_to_vouch(self) -> dict[str, list[str]]:
        match self._taint:
            case {"kind": "connector", "name": name}:
                purpose = "For new Sessions, if no stranger can write what that Connector returns:"
                return {purpose: [f"wisp connectors trust {shell_word(name)}"]}
            case {"kind": "file"}:
                purpose = "For new Sessions, once you have read the marked files:"
                return {purpose: [f"wisp projects trust --files {shell_word(self._root)}"]}
        return {}

    def _ask(self) -> str:
        return f"wisp run {self._outcome['sessionId']} {_AGAIN} --interactive"

    def _allow(self, tool: str, options: str) -> str:
        return f"wisp permissions set {tool} allow {options} {self._project}"

    def _options(self, tool: str) -> list[str]:
        """For each refused call of the tool, the `--arg`s that allow just that."""
        listed = [call for call in self._outcome["toolCalls"] if call["name"] == tool]
        made = [call["arguments"] for call in self._made if call["name"] == tool]
        if len(listed) != len(made):  # they could not be paired
            return []
        # An argument that the call left out, such as a `cc`, must not stay free.
        absent: Json = dict.fromkeys(self._declared(tool) or ())
        options = [
            as_options(absent | self._deciding(tool, arguments))
            for call, arguments in zip(listed, made, strict=True)
            if arguments is not None and was_refused(call) and "confirmation" not in call
        ]
        return list(dict.fromkeys(filter(None, options)))[:_MAX_CALLS]

    def _declared(self, tool: str) -> list[str] | None:
        """The names of the arguments of a Connector's tool, or None if they cannot be had."""
        with suppress(ClientError):
            if spec := find_connector_tool(self._client, tool):
                return list(spec.parameters.get("properties", ()))
        return None

    def _caution(self, tool: str) -> str:
        is_open = tool.startswith("mcp__") and self._declared(tool) is None
        return f"{_FROM_THE_MODEL} {_LEFT_FREE}" if is_open else _FROM_THE_MODEL

    def _deciding(self, tool: str, arguments: Json) -> Json:
        """Those of the arguments that say what the call reaches."""
        if tool == "bash_run":
            return {"command": arguments["command"]} if "command" in arguments else {}
        if not tool.startswith("fs_"):
            return arguments
        if not isinstance(path := arguments.get("path"), str):
            return {}
        path = os.path.normpath(path).removeprefix(os.path.join(self._root, ""))
        if os.path.isabs(path) or path.startswith(("..", "~")) or path == ".":
            return {}
        return {"path": glob.escape(path)}  # or a path of ** would allow every file
