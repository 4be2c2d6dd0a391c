"""Where text has come from that the owner does not vouch for."""

from enum import StrEnum
from typing import NamedTuple


class TaintKind(StrEnum):
    THIRD_PARTY = "third_party"  # the `input` or the `arguments` of a message
    TOKEN = "token"  # a Service Token that is not trusted
    CONNECTOR = "connector"
    CALLER_TOOL = "caller_tool"  # that is not declared `trusted`
    SHELL = "shell"  # that can reach the network, or has no sandbox
    MEMORY = "memory"
    FILE = "file"  # that is marked
    UNKNOWN = "unknown"  # in a Session from before the source was kept


class Taint(NamedTuple):
    kind: str
    name: str


class Mark(NamedTuple):
    """On a file that may hold such text, or on a folder for all in it. The path "" is a whole Project."""

    path: str
    new_names: str = ""  # the end of the path that was chosen by the same hand, and so is such text too
    pending: str = ""  # an id, while the call that may write there is still to be accounted for
