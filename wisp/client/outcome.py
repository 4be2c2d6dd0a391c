"""What `Client.run` returns."""

from typing import Any, Literal, NamedTuple

from wisp.client.errors import NoAnswer

_WHY_NO_ANSWER = {"cancelled": "The Run was cancelled.", "parked": "The Run waits: see `wisp confirm`."}


class Outcome(NamedTuple):
    """A Run that has ended, or is parked."""

    document: dict[str, Any]  # all that the API says of it
    key: str  # the same message with this key meets the same turn

    @property
    def status(self) -> Literal["completed", "failed", "cancelled", "parked"]:
        status: Literal["completed", "failed", "cancelled", "parked"] = self.document["status"]
        return status

    @property
    def run_id(self) -> str:
        return str(self.document["runId"])

    @property
    def session_id(self) -> str:
        return str(self.document["sessionId"])

    @property
    def joined(self) -> str | None:
        """The Run that this message steered. That Run's sender gets the same answer."""
        return self.document.get("joined")

    @property
    def text(self) -> str:
        """The answer. Raises NoAnswer unless the Run completed, so that a part cannot pass for the whole."""
        return str(self._output()["text"])

    @property
    def structured(self) -> Any:
        """The value that an `outputSchema` asked for. Raises NoAnswer as `text` does."""
        return self._output().get("structured")

    def _output(self) -> Any:
        if failure := self.document.get("failure"):
            raise NoAnswer(failure["reason"], failure["message"])
        if self.status != "completed":
            raise NoAnswer(self.status, _WHY_NO_ANSWER[self.status])
        return self.document["output"]
