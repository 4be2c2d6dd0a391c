"""The settings. Keys, defaults and descriptions live in schemas/config.schema.json."""

import ipaddress
import json
import os
import re
import zoneinfo
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from wisp import home
from wisp.failures import ConfigError
from wisp.text import jsontext, schema
from wisp.text.jsontext import Json

_CHECKER = schema.Checker(schema.load("config.schema.json"), "the config")
KEYS: dict[str, Json] = {key: spec for key, spec in _CHECKER.schema["properties"].items() if key != "$schema"}
_PARTIAL_CHECKER = schema.Checker(_CHECKER.schema | {"required": []}, "the config")
PLACEHOLDER_TOKEN = "-" * 32  # lets a config be checked where its agentToken is not at hand
MODEL_SOURCES = {"proxyUrl", "localModel"}  # alternatives, so overriding either one drops both
_URL_KEYS = (
    "proxyUrl",
    "loginIssuer",
    "loginRedirectUri",
    "attestationCollateralUrl",
    "updateUrl",
    "otlpEndpoint",
)
# By API, the fields that carry the conversation, or that would have the provider keep it.
_ALWAYS_RESERVED = {"model", "messages", "tools", "stream"}
_KEPT_BY_THE_PROVIDER = {"store", "background", "conversation", "previous_response_id"}
RESERVED_PARAMS = {
    "chat": _ALWAYS_RESERVED,
    "responses": _ALWAYS_RESERVED | {"input", "instructions", "prompt"} | _KEPT_BY_THE_PROVIDER,
    "messages": _ALWAYS_RESERVED | {"system"},
}
# They decide where a conversation goes, and what answers it.
_MODEL_SETTINGS = (
    "proxyUrl", "proxyApi", "proxyHeaders", "localModel", "model", "modelParams", "contextWindowTokens",
    "attestationMode", "attestationMeasurements", "attestationTcbStatuses",
)  # fmt: skip
_SECRET_HEADERS = r"(proxy-)?authorization|(x-(goog-)?)?api-key|cookie"
_FRAMING_HEADERS = (
    r"host|connection|upgrade|expect|te|content-(length|type)|(transfer|content|accept)-encoding"
)


@dataclass(frozen=True, repr=False, eq=False)
class Config:
    """One field for each key of the schema. Paths are absolute."""

    file: str
    wisp_home: str
    agent_token: str
    host: str
    port: int
    remote_listen: str | None
    remote_hosts: list[str]
    remote_tls_cert: str | None
    remote_tls_key: str | None
    remote_plain_http: bool
    remote_owner_token: bool
    proxy_url: str | None
    proxy_api: str
    proxy_headers: dict[str, str]
    local_model: str | None
    model: str | None
    model_params: Json
    model_prices: Json
    require_login: bool
    login_issuer: str | None
    login_client_id: str
    login_client_secret: str | None
    login_scopes: list[str]
    login_redirect_uri: str
    attestation_mode: str
    attestation_measurements: list[dict[str, str]]
    attestation_tcb_statuses: list[str]
    attestation_collateral_url: str
    attestation_root_ca: str | None
    re_attest_interval_ms: int
    re_attest_transient_grace: int
    max_concurrent_runs: int
    max_queued_runs_per_session: int
    max_runs_per_token: int
    max_connections_per_token: int
    max_bytes_per_token: int
    max_fork_bytes_per_token: int
    idempotency_ttl_ms: int | None
    run_record_retention_ms: int
    history_retention_ms: int | None
    shutdown_drain_timeout_ms: int
    llm_stall_timeout_ms: int
    llm_max_retries: int
    llm_retry_base_ms: int
    webhook_retry_base_ms: int
    context_window_tokens: int | None
    graph_recursion_limit: int
    tool_call_limit: int
    confirmation_modes: list[str]
    confirm_timeout_ms: int
    bash_timeout_ms: int
    bash_max_memory_bytes: int
    bash_max_processes: int
    bash_sandbox: str
    bash_network: bool
    bash_read_paths: list[str]
    connector_timeout_ms: int
    max_tool_result_chars: int
    undo_max_bytes: int
    skill_paths: list[str]
    log_level: str
    log_format: str
    update_url: str | None
    otlp_endpoint: str | None
    timezone: str | None

    @property
    def model_settings(self) -> Json:
        return self.values(_MODEL_SETTINGS)

    def values(self, keys: Iterable[str]) -> Json:
        return {key: getattr(self, _snake_case(key)) for key in keys}

    def changed(self, values: Json) -> "Config":
        """A copy with these values, which are not checked."""
        return replace(self, **{_snake_case(key): value for key, value in values.items()})

    @cached_property
    def zone(self) -> tzinfo | None:
        """None for the system's. Raises ConfigError."""
        if not self.timezone:
            return None
        try:
            return zoneinfo.ZoneInfo(self.timezone)
        except (ValueError, LookupError, OSError):
            raise ConfigError("timezone must be a name that this system knows, like Europe/Paris") from None


def load(home_flag: str | None = None, config_flag: str | None = None, flags: Json | None = None) -> Config:
    """Read the file, the environment and `flags`; a later one wins. Raises ConfigError."""
    location = home.locate(home_flag, config_flag)
    if config_flag and not os.path.exists(location.config_file):
        raise ConfigError(f"{location.config_file} does not exist")
    values = home.read_config(location.config_file)
    if values.get("wispHome") is not None and is_found_by_variable(home_flag, config_flag):
        raise ConfigError(
            f"wispHome is set in {location.config_file}, which was itself found through WISP_HOME"
        )
    return combine(values, location, flags or {})


def is_found_by_variable(home_flag: str | None, config_flag: str | None) -> bool:
    return bool(os.environ.get("WISP_HOME")) and not (home_flag or config_flag)


def combine(values: Json, location: home.Location, flags: Json) -> Config:
    """Lay the environment and `flags` over the file's `values`. Raises ConfigError."""
    flags = _without_unset(flags)
    overridden = overrides(flags)
    values = _merge(resolve_paths(_without_unset(values), location.config_folder), overridden)
    # Each value is checked alone first, so that an error can name the file or variable that it came from.
    for key, value in values.items():
        if key not in flags and (problem := _PARTIAL_CHECKER.first_error({key: value})):
            raise ConfigError(f"{variable(key) if key in overridden else location.config_file}: {problem}")
    return build(values, location)


def overrides(flags: Json) -> Json:
    """What the environment and `flags` put in place of the file's values."""
    return resolve_paths(_merge(_from_environment(), _without_unset(flags)), "")


def _merge(base: Json, overlay: Json) -> Json:
    if overlay.keys() & MODEL_SOURCES:
        base = {key: value for key, value in base.items() if key not in MODEL_SOURCES}
    return base | overlay


def build(values: Json, location: home.Location) -> Config:
    """Check `values`, and fill in the defaults."""
    if "agentToken" not in values:
        fix = "add it there" if os.path.exists(location.config_file) else "run `wisp init`"
        raise ConfigError(
            f"agentToken is missing from {location.config_file}: {fix}, or set WISP_AGENT_TOKEN"
        )
    if problem := _CHECKER.first_error(values):
        raise ConfigError(problem)
    values = {key: values.get(key, spec.get("default")) for key, spec in KEYS.items()}
    _check_constraints(values)
    for key, value in values.items():
        if isinstance(value, float):  # JSON Schema counts 3008.0 as an integer
            values[key] = int(value)
    if isinstance(values["loginScopes"], str):
        values["loginScopes"] = values["loginScopes"].split()
    if values["proxyUrl"]:
        values["proxyUrl"] = values["proxyUrl"].rstrip("/")
    remote = is_remote(values["proxyUrl"])
    if values["requireLogin"] is None:
        values["requireLogin"] = remote
    values["attestationMode"] = values["attestationMode"] or ("enforce" if remote else "off")
    values["wispHome"] = location.home
    config = Config(file=location.config_file, **{_snake_case(key): value for key, value in values.items()})
    _ = config.zone  # so that a wrong name stops the start
    return config


def faults(values: Json, file: str, last: str = "") -> dict[str, str]:
    """What is wrong with the `values` of a config file, by key.

    `build` stops at the first fault, so the keys are added one at a time. Of two that conflict, the later
    one is blamed, and `last` names a key to add after all the others.
    """
    location, values = home.Location("", file), _without_unset(values)
    accepted, found = {"agentToken": PLACEHOLDER_TOKEN}, {}
    if "agentToken" not in values | _from_environment():
        found["agentToken"] = "agentToken is required, in the config or as WISP_AGENT_TOKEN"
    with suppress(ConfigError):
        build(accepted | resolve_paths(values, location.config_folder), location)
        return found
    for key in sorted(values, key=lambda key: key == last):
        try:
            setting = resolve_paths({key: values[key]}, location.config_folder)
            build(accepted | setting, location)
            accepted |= setting
        except ConfigError as error:
            found[key] = str(error)
    return found


def is_remote(url: str | None) -> bool:
    return bool(url and not is_loopback(urlsplit(url).hostname or ""))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def variable(key: str) -> str:
    """The environment variable that sets `key`."""
    return "WISP_" + _snake_case(key).upper().removeprefix("WISP_")


def _snake_case(key: str) -> str:
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)


def _without_unset(values: Json) -> Json:
    """Null means unset. An unknown key is kept even so, for the schema to report it."""
    return {key: value for key, value in values.items() if value is not None or key not in KEYS}


def _from_environment() -> Json:
    texts = {key: os.environ.get(variable(key), "").strip() for key in KEYS if key != "wispHome"}
    return {key: parse(key, text) for key, text in texts.items() if text}


def parse(key: str, text: str) -> Any:
    """`text` as a value of `key`'s type. If it is none, it stays text, for the schema to report."""
    kind = _CHECKER.schema["properties"][key]["type"]
    if kind == "boolean":
        return {"1": True, "true": True, "0": False, "false": False}.get(text.lower(), text)
    if "string" not in kind or ("array" in kind and text.startswith("[")):
        with suppress(ValueError):
            return jsontext.loads(text)
    return text


def resolve_paths(values: Json, base: str) -> Json:
    """Expand `~` in paths, and start relative ones at `base`."""

    def path(value: Any) -> Any:
        if isinstance(value, list):
            return [path(item) for item in value]
        return home.absolute(value, base) if value and isinstance(value, str) else value

    keys = {"attestationRootCa", "bashReadPaths", "remoteTlsCert", "remoteTlsKey", "skillPaths"}
    model = str(values.get("localModel"))
    if model.lower().endswith(".gguf") or model.startswith(("/", ".", "~")):
        keys.add("localModel")
    return {key: path(value) if key in keys else value for key, value in values.items()}


def _check_constraints(values: Json) -> None:
    """The checks that the JSON Schema cannot express."""
    try:
        json.dumps(values, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ConfigError("the config holds NaN, Infinity or text that is not Unicode") from None
    if not is_loopback(values["host"]):
        raise ConfigError("host must be a loopback address, such as 127.0.0.1")
    if values["remoteListen"] and int(values["remoteListen"].rpartition(":")[2]) > 65535:
        raise ConfigError("remoteListen's port must be at most 65535")
    if values["proxyUrl"] and values["localModel"]:
        raise ConfigError("proxyUrl and localModel are both set: keep one")
    if reserved := values["modelParams"].keys() & RESERVED_PARAMS[values["proxyApi"]]:
        raise ConfigError(f"modelParams cannot set {min(reserved)}, which Wisp fills in")
    for name in map(str.lower, values["proxyHeaders"]):
        if re.fullmatch(_SECRET_HEADERS, name):
            raise ConfigError(f"proxyHeaders cannot set {name}: a secret goes in `wisp login`")
        if re.fullmatch(_FRAMING_HEADERS, name):
            raise ConfigError(f"proxyHeaders cannot set {name}, which Wisp fills in")
    for key in filter(values.get, _URL_KEYS):
        try:
            url = urlsplit(values[key])
            # Nothing can be reached at port 0, but to a listener it means any free port.
            usable = bool(url.hostname) and (url.port != 0 or key == "loginRedirectUri")
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError(f"{key} has no usable host and port")
        if "@" in url.netloc:
            raise ConfigError(f"{key} cannot hold a user name or password")
        if key == "proxyUrl":
            _check_base_url(values[key], values["proxyApi"])


def _check_base_url(url: str, api: str) -> None:
    if re.search(r"[?#]|/chat/completions/*$", url):
        raise ConfigError("proxyUrl must be a base URL, without /chat/completions or a query")
    if api != "chat" and url.rstrip("/").endswith(f"/v1/{api}"):
        raise ConfigError(f"proxyUrl must be a base URL, without /{api}")
