"""What the owner lets an agent do."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from wisp.records.hosts import Host
from wisp.text.jsontext import Json


class Decision(StrEnum):
    ALLOW = "allow"
    ASK = "ask"
    DENY = "deny"


class Rule(NamedTuple):
    tool: str
    decision: Decision
    project_root: str | None = None
    args: Json | None = None  # by argument, the values for which the Rule holds
    trusted_only: bool | None = None  # if it is not said, it depends on the tool: see `tools/rules.py`


class Grant(NamedTuple):
    """Lifts the taint's guard from some calls of one turn. It allows nothing that no Rule allows."""

    tool: str
    args: Json | None = None
    max_calls: int = 1


class ProjectSettings(NamedTuple):
    """A Project's own settings, laid over the config's."""

    bash_network: bool = False
    bash_read_only: bool = False
    bash_read_paths: Sequence[str] = ()
    bash_path: Sequence[str] = ()
    bash_repository: str | None = None
    bash_hosts: Sequence[Host] = ()
    bash_package_hosts: Sequence[Host] = ()
    bash_registry_env: Sequence[tuple[str, str]] = ()
    bash_needs_sandbox: bool = False  # the preset allowed the shell, and it never allows one without
    memory: bool = False
