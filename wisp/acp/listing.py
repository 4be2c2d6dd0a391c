"""The threads that an editor can offer to open again: those begun in an editor, the latest first."""

from wisp.acp import content
from wisp.client.api import Client
from wisp.text.jsontext import Json
from wisp.text.review import wrap

KEY_PREFIX = "acp:"  # of the externalKey of each Session that an editor makes
_PAGE_ROWS = 100
_TITLE_WIDTH = 80


def page(client: Client, cwd: str | None, cursor: str | None) -> Json:
    """A page is empty only at the end, however many Sessions of other kinds lie between the threads."""
    while True:
        query = {"projectRoot": cwd, "origin": "cli", "order": "updated", "cursor": cursor}
        found = client.call_patiently("GET", "/v1/sessions", limit=_PAGE_ROWS, **query)
        threads = [thread for session in found["sessions"] if (thread := _describe(client, session, cwd))]
        cursor = found["nextCursor"]
        if threads or not cursor:
            return {"sessions": threads, "nextCursor": cursor}


def _describe(client: Client, session: Json, cwd: str | None) -> Json | None:
    if not (session["externalKey"] or "").startswith(KEY_PREFIX):
        return None
    opening = client.call_patiently("GET", f"/v1/sessions/{session['id']}/history", limit=1)["messages"]
    if not opening:  # an editor makes a Session whenever its panel opens
        return None
    words = " ".join(content.without_files(opening[0]["text"]).split())
    return {
        "sessionId": session["id"],
        "cwd": cwd or session["projectRoot"],  # as the editor spells it, which may be through a link
        "title": session["title"] or wrap(words[: 2 * _TITLE_WIDTH] or "Untitled", _TITLE_WIDTH)[0],
        "updatedAt": session["updatedAt"],
    }
