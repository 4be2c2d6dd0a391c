"""Resolves a server's command against this shell's folder and PATH."""

import os


def search_path(env: dict[str, str]) -> str:
    """The server's own PATH, or else this shell's, without the entries that depend on the current folder."""
    return os.pathsep.join(filter(os.path.isabs, os.get_exec_path(os.environ | env)))


def absolute_if_path(word: str, folder: str = "") -> str:
    path = os.path.join(folder, word)
    if os.path.dirname(word) or word in (os.curdir, os.pardir):
        is_path = os.path.exists(path)
    else:  # `server.py` is a file, but `run` is a word and so is `example.com`, whatever folder has its name
        is_path = "." in word and os.path.isfile(path)
    return os.path.abspath(path) if is_path and not os.path.isabs(word) else word
