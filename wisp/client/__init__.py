"""The client of Wisp's API, which needs the standard library alone. The names here are public."""

from wisp.client.api import Client
from wisp.client.errors import ApiError, ClientError, NoAnswer, Unreachable
from wisp.client.outcome import Outcome
from wisp.client.tools import Tool, tool

__all__ = ["ApiError", "Client", "ClientError", "NoAnswer", "Outcome", "Tool", "Unreachable", "tool"]
