"""The home's backup."""

from pathlib import Path

from wisp.api.handler import Call, Parts
from wisp.failures import Refusal, StorageError, forbidden, invalid
from wisp.http.server import Response, Stream
from wisp.store.database import Page
from wisp.system.paths import real_path


async def get_backup(wisp: Parts, call: Call) -> Response:
    from wisp.store.backup import snapshot

    if call.remote:
        raise forbidden("A backup holds the secrets, so the remote listener does not give one.")
    if "saveTo" in call.query:
        _check_destination(wisp, call.query["saveTo"])
    try:
        pieces = await snapshot.take(wisp.store, wisp.config.file)
    except StorageError as error:
        raise Refusal(507, "storage_failed", f"No backup was made, because {error}.") from None
    return Response(200, Stream(pieces), "application/octet-stream", (("Cache-Control", "no-store"),))


def _check_destination(wisp: Parts, path: str) -> None:
    if "\0" in path or not Path(path).is_absolute():
        raise invalid("saveTo must be an absolute path.")
    store, file = wisp.store, real_path(path)
    if file.is_relative_to(real_path(wisp.config.wisp_home)) or file == real_path(wisp.config.file):
        raise invalid("A backup cannot be saved among the files that it copies.")
    known = {
        *(rule.project_root for rule in store.rules.all),
        *(webhook.project_root for webhook in store.webhooks.all),
        *(root for connector in wisp.connectors.by_name.values() for root in connector.projects),
        *(root for token in store.tokens.by_id.values() for root in token.caller.projects),
        *store.project_settings.by_root,
    }
    for folder in filter(str.isprintable, map(str, file.parents)):
        if folder in known or store.sessions.page(Page(1, None), None, folder, None)[0]:
            raise invalid(
                f"A backup holds the secrets, and the agent could read it in the Project {folder}:"
                " save it elsewhere."
            )
