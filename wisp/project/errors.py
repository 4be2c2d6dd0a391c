"""Why a Folder refuses a path, and what the model is advised to do next."""

import errno

from wisp.failures import ToolError
from wisp.text.jsontext import fix_surrogates

STAY_INSIDE = "Use a path inside it, such as docs/notes.txt, or ask for a copy there."
GO_WITHOUT = "Go on without it."
READ_AGAIN = "Nothing was written. Read it again."
DRAFT = "Put the change that you would make in your answer."
CONNECTORS_CODE = (
    "a Connector's program could load it, and runs outside the sandbox. The owner can move that program out "
    "of the Project, or into a folder of its own"
)
_ADVICE: dict[tuple[str, int | None], str] = {
    ("read", errno.EISDIR): "Use fs_list.",
    ("read", errno.EACCES): GO_WITHOUT,
    ("read", errno.EINVAL): GO_WITHOUT,
    ("list", errno.EACCES): GO_WITHOUT,
    ("list", errno.ENOTDIR): "If it is a file, use fs_read.",
    ("write", errno.EISDIR): "Add a file's name.",
    ("write", errno.EACCES): DRAFT,
    ("write", errno.EFBIG): "Write smaller files, or use the shell if you have one.",
}


class FolderError(ToolError):
    """The message is also shown to owners. `advice` is what the file tools add for the model."""

    def __init__(
        self, message: str, *, missing: bool = False, advice: str = "", errno: int | None = None
    ) -> None:
        super().__init__(fix_surrogates(message))
        self.missing = missing
        self.advice = advice
        self.errno = errno  # if it was the operating system that refused


def from_os_error(verb: str, path: str, error: OSError) -> FolderError:
    return FolderError(
        f"Cannot {verb} {path}: {error.strerror}.",
        missing=isinstance(error, FileNotFoundError | NotADirectoryError),
        advice=_ADVICE.get((verb, error.errno), ""),
        errno=error.errno,
    )


def protected(path: str, reason: str) -> FolderError:
    return FolderError(f"{path} is protected: {reason}.", advice=DRAFT)
