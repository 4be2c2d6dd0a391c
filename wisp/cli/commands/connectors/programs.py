"""Resolves a server's command against this shell's folder and PATH."""

import os


def search_path(env: dict[str, str]) -> str:
    """The server's own PATH, or else this shell's, without the entries that depend on the current folder."""
    return os.pathsep.join(filter(os.path.isabs, os.get_exec_path(os.environ | env)))


def absolute_if_path(word: str, folder: str = "") -> str:
    # A bare word such as `run` is left alone, even if a file here happens to have that name.
    is_path = (os.path.dirname(word) or "." in word) and os.path.exists(os.path.join(folder, word))
    return os.path.abspath(os.path.join(folder, word)) if is_path and not os.path.isabs(word) else word
