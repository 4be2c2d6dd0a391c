"""Reads the body of a request for a Run."""

import hashlib
import json

from wisp.api.handler import Call
from wisp.api.permissions import check_paths
from wisp.api.sessions import DEFAULT_ORIGIN, session_name
from wisp.config import RESERVED_PARAMS, Config
from wisp.failures import forbidden, invalid
from wisp.records.callers import OWNER
from wisp.records.rules import Grant
from wisp.records.runs import CallerTool, Mode, Options
from wisp.runs.request import Key, RunRequest, SkillCall
from wisp.text.jsontext import Json, dumps, without_nulls
from wisp.traces import spans

MAX_OPTION_BYTES = 64 * 2**10


def parse(call: Call, config: Config) -> RunRequest:
    """Raises Refusal."""
    body = call.body()
    if ("input" in body) == ("skill" in body):
        raise invalid("Send exactly one of input and skill.")
    for name in ("arguments", "argumentsAuthor"):
        if name in body and "skill" not in body:
            raise invalid(f"{name} goes with skill, not with input.")
    if "skill" in body:
        third_party = body.get("argumentsAuthor") == "third_party"
        body["input"] = SkillCall(body["skill"], body.get("arguments", ""), third_party)
    return RunRequest(
        caller=call.caller,
        session=call.path["id"] if "id" in call.path else session_name(body["session"]),
        input=body["input"],
        key=key_of(call),
        model_preference=body.get("modelPreference"),
        mode=body.get("confirmationMode", Mode.POLICY),
        options=_options(call, config),
    )


def _options(call: Call, config: Config) -> Options:
    given = _given_options(call.unchecked_body)
    for name, value in given.items():
        if len(dumps(value).encode()) > MAX_OPTION_BYTES:
            raise invalid(f"{name} is over {MAX_OPTION_BYTES // 2**10} KiB.")
    if params := given.get("modelParams"):
        if call.caller is not OWNER:
            raise forbidden("modelParams needs the owner's token.")
        if reserved := params.keys() & RESERVED_PARAMS[config.proxy_api]:
            raise invalid(f"modelParams cannot set {min(reserved)}, which Wisp fills in.")
    if "grants" in given and not call.caller.trusted:
        raise forbidden("grants needs the owner's token, or a Service Token that is trusted.")
    for grant in given.get("grants", ()):
        check_paths(grant["tool"], grant.get("args"))
    limits = given.get("limits", {})
    return Options(
        output_schema=given.get("outputSchema"),
        model_params=params,
        max_steps=limits.get("maxSteps"),
        max_total_tokens=limits.get("maxTotalTokens"),
        max_cost=limits.get("maxCost"),
        timeout_ms=limits.get("timeoutMs"),
        grants=tuple(
            Grant(each["tool"], each.get("args"), int(each.get("maxCalls") or 1))
            for each in given.get("grants", ())
        ),
        tools=_tools(given.get("tools", ())),
        steer="whenBusy" in given,
        traceparent=spans.accept(call.headers.get("traceparent")),
    )


def _tools(declared: list[Json]) -> tuple[CallerTool, ...]:
    if len({tool["name"] for tool in declared}) < len(declared):
        raise invalid("tools has two of the same name.")
    return tuple(
        CallerTool(
            tool["name"],
            tool["description"],
            tool["inputSchema"],
            tool["trusted"],
            bool(tool.get("readOnly")),
            tool.get("trustedOnly"),
        )
        for tool in declared
    )


def _given_options(raw: Json) -> Json:
    """Those that say anything. Inside all but `limits`, a null means something."""
    options = {}
    if (limits := without_nulls(raw.get("limits"))) not in (None, {}):
        options["limits"] = limits
    if raw.get("outputSchema") is not None:
        options["outputSchema"] = raw["outputSchema"]
    for name in ("modelParams", "grants", "tools", "whenBusy"):
        if raw.get(name) not in (None, {}, [], "queue"):
            options[name] = raw[name]
    return options


def key_of(call: Call) -> Key | None:
    """A repeat is answered even if its body would now be refused, so any field may hold anything here."""
    raw = call.unchecked_body
    if not (isinstance(raw, dict) and isinstance(key := raw.get("idempotencyKey"), str) and key):
        return None
    body = without_nulls(raw)
    session: object = call.path.get("id")
    if session is None:
        named = body.get("session")
        session = {"origin": DEFAULT_ORIGIN} | named if isinstance(named, dict) else {}
    meaning = [session, *map(body.get, ("input", "skill", "arguments", "modelPreference"))]
    # Fingerprints are stored, so a field that a release adds counts only when it is not at its default.
    for name, value, default in (
        ("mode", body.get("confirmationMode"), Mode.POLICY),
        ("arguments_author", body.get("argumentsAuthor"), "owner"),
        ("options", _given_options(raw), {}),
    ):
        if value not in (None, default):
            meaning.append({name: value})
    return Key(key, hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest())
