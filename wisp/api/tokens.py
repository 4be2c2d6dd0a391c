"""Making, listing, rotating, enabling and revoking Service Tokens."""

import secrets
from functools import partial

from wisp.api.access import SECRET_PREFIX
from wisp.api.handler import Call, Parts, listing_by
from wisp.concurrency.tasks import contain
from wisp.failures import Refusal, invalid, not_found, unauthorized
from wisp.http.server import Response, json_response
from wisp.project.roots import resolve_root
from wisp.records.callers import OWNER, Caller, Scope
from wisp.records.clock import now, parse_rfc3339, rfc3339
from wisp.store.tokens import Token, digest
from wisp.text.jsontext import Json

MAX_RUNS_AWAITED = 32  # a token with more must not be able to delay the answer to its own revocation


async def create_token(wisp: Parts, call: Call) -> Response:
    body = call.body()
    name, scopes = body["name"], frozenset(body["scopes"])
    projects = sorted(
        {await resolve_root(path, field=f"projects[{n}]") for n, path in enumerate(body.get("projects", ()))}
    )
    if Scope.FILES in scopes and Scope.RUN not in scopes:
        raise invalid("The scope files needs run too, since a token reaches files through its own Sessions.")
    if bool(projects) != bool(scopes & {Scope.RUN, Scope.CONFIRM}):
        raise invalid("The scopes run and confirm need projects, and projects needs one of them.")
    caller = Caller(f"{name}/{secrets.token_hex(8)}", scopes, projects, body.get("trusted", False))
    secret, expires_at = _new_secret(), _future_time(body["expiresAt"]) if "expiresAt" in body else None
    token = Token(caller, digest(secret), now(), int(body.get("dailyTokens", 0)) or None, expires_at)
    async with wisp.store.tokens.changing:
        if name.lower() == OWNER.name or wisp.store.tokens.named(name):
            raise Refusal(
                409, "token_exists", "That name is taken: rotate its token, or choose another name."
            )
        await wisp.store.tokens.save(token)
    return json_response(_view(wisp, token) | {"token": secret}, 201)


async def list_tokens(wisp: Parts, call: Call) -> Response:
    views = [_view(wisp, each) for each in wisp.store.tokens.by_id.values()]
    return listing_by("name", call, "tokens", views)


async def get_own_token(wisp: Parts, call: Call) -> Response:
    if call.caller is OWNER:
        return json_response({"name": OWNER.name, "scopes": sorted(Scope), "projects": None, "trusted": True})
    if not (token := wisp.store.tokens.by_id.get(call.caller.id)):
        raise unauthorized("The Service Token has been revoked.")
    return json_response(_view(wisp, token))


async def rotate_token(wisp: Parts, call: Call) -> Response:
    grace_ms, secret = int(call.body().get("graceMs", 0)), _new_secret()
    async with wisp.store.tokens.changing:
        old = _find(wisp, call)
        old_until = now() + grace_ms if grace_ms and old.enabled else 0
        token = old._replace(digest=digest(secret), old_digest=old.digest, old_until=old_until, enabled=True)
        await wisp.store.tokens.save(token)
    return json_response(_view(wisp, token) | {"token": secret})


async def enable_token(wisp: Parts, call: Call) -> Response:
    async with wisp.store.tokens.changing:
        token = _find(wisp, call)._replace(enabled=True)
        await wisp.store.tokens.save(token)
    return json_response(_view(wisp, token))


async def revoke_token(wisp: Parts, call: Call) -> Response:
    tokens = wisp.store.tokens
    if not tokens.named(call.path["name"]):
        await wisp.store.db.flush()  # a 404 must not hide a revocation that the disk has yet to take
    token_id = _find(wisp, call).caller.id
    try:
        async with tokens.changing:
            await tokens.delete(token_id)
    finally:  # after a crash at this point, recovery cancels the token's parked Runs
        end_work = partial(_end_work, wisp, token_id)
        if wisp.executor.caps.count_runs(token_id) > MAX_RUNS_AWAITED:
            wisp.tasks.start_soon(contain, "revocation", end_work)
        else:
            await end_work()
    return Response(204)


async def _end_work(wisp: Parts, token_id: str) -> None:
    wisp.access.end_requests(token_id)
    if wisp.executor.caps.count_runs(token_id):  # finding them takes a look at everyone's
        await wisp.stopper.cancel_sent_by(token_id)


def _new_secret() -> str:
    return SECRET_PREFIX + secrets.token_urlsafe(32)


def _future_time(text: str) -> int:
    if (at := parse_rfc3339(text)) is None:
        raise invalid("expiresAt must be a time with its zone, like 2030-01-31T00:00:00Z.")
    if at <= now() or int(text[:4]) > 9000:
        raise invalid("expiresAt must be in the future, and before the year 9000.")
    return at


def _find(wisp: Parts, call: Call) -> Token:
    if not (token := wisp.store.tokens.named(call.path["name"])):
        raise not_found("Service Token")
    return token


def _view(wisp: Parts, token: Token) -> Json:
    return {
        "name": token.caller.name,
        "scopes": sorted(token.caller.scopes),
        "projects": token.caller.projects,
        "trusted": token.caller.trusted,
        "enabled": token.enabled,
        "dailyTokens": token.daily_tokens,
        "tokensToday": wisp.store.tokens.spent_today(token.caller.id),
        "expiresAt": token.expires_at and rfc3339(token.expires_at),
        "createdAt": rfc3339(token.created_at),
    }
