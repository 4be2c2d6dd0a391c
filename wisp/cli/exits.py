"""How a command ends: its exit code, and the error that sets it."""

from wisp.failures import ConfigError, NoRoomError, WispError

FAILED, USAGE, PARKED, NO_RUNTIME, BAD_TOKEN, EX_TEMPFAIL, EX_CONFIG = 1, 2, 3, 4, 5, 75, 78


class Exit(WispError):
    """Ends the command with `code`, and prints the message on stderr."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def exit_code(error: WispError) -> int:
    # Here, so that `wisp serve` does not load the client.
    from wisp.client.errors import ApiError, Unreachable, Unsendable

    match error:
        case Exit():
            return error.code
        case ApiError(status=401):
            return BAD_TOKEN
        case Unreachable():
            return NO_RUNTIME
        case Unsendable():
            return USAGE
        case NoRoomError():
            return EX_TEMPFAIL
        case ConfigError():
            return EX_CONFIG
    return FAILED
