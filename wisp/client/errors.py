"""What a request can fail with. A program tells errors apart by class or `code`, and never by their words."""

from wisp.failures import WispError


class ClientError(WispError):
    code: str


class ApiError(ClientError):
    """The Runtime answered with an HTTP error status. `code` is the API's own."""

    def __init__(self, status: int, document: dict[str, str]) -> None:
        super().__init__(document["error"])
        self.code = document["code"]
        self.status = status
        self.document = document


class Unreachable(ClientError):
    """No Runtime answered. The request may have arrived all the same."""

    code = "unreachable"


class NotServed(Unreachable):
    """No Runtime holds the home's lock."""

    def __init__(self, home_dir: str) -> None:
        self.problem = f"no Runtime is serving {home_dir}"
        super().__init__(f"{self.problem}: start one with `wisp up`")


class NoAnswer(ClientError):
    """The answer was read of a Run that has not completed. `code` is its failure's reason, or its status."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unsendable(ClientError):
    """The address, the token or the body's size cannot be right, so nothing was sent."""

    code = "unsendable"


class OverGatewayLimit(ClientError):
    """A reverse proxy refused the request for its size."""

    code = "over_gateway_limit"


class BrokenOff(ClientError):
    """Only a part of a file was sent or received."""

    code = "broken_off"
