"""What every request passes on its way to a handler: the Host, the caller, its route, and its query.

A handler is the function, in one of the `RESOURCES`, that is named as the route's `operationId`.
"""

import hmac
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from importlib import import_module

from wisp.api.caps import URGENT, RequestCaps
from wisp.api.handler import Call, Parts
from wisp.config import is_loopback
from wisp.failures import Refusal, StorageError, unauthorized
from wisp.http.router import Operation, Router, parse_body
from wisp.http.server import Deferred, Request, Response
from wisp.records.callers import ANONYMOUS, OWNER, Caller
from wisp.runs.caps import RETRY_SOON

RESOURCES = (
    "attestation", "audit", "auth", "backup", "changes", "connectors", "doctor", "events", "files", "model",
    "moves", "permissions", "projects", "runs", "sessions", "skills", "system", "tokens", "usage", "waits",
    "webhooks",
)  # fmt: skip
_HOST = re.compile(r"(?:\[(.+)\]|([^:]+))(?::[0-9]*)?")


class App:
    def __init__(self, parts: Parts, lock_token: str) -> None:
        self._parts = parts
        self._owner_tokens = parts.config.agent_token.encode(), lock_token.encode()
        self._remote_hosts = {name.lower().strip("[].") for name in parts.config.remote_hosts}
        self._caps = RequestCaps(parts.executor.caps)
        self._router = Router(parts.document)
        modules = [import_module(f"wisp.api.{resource}") for resource in RESOURCES]
        functions = {name: value for module in modules for name, value in vars(module).items()}
        self._handlers: dict[str, Callable[[Parts, Call], Awaitable[Response | Deferred]]] = {
            operation.id: functions[operation.id] for operation in self._router.operations
        }

    async def __call__(self, request: Request, remote: bool = False) -> Response | Deferred:
        public = request.path in self._router.public_paths
        if not (remote and public):  # a load balancer's probe names whatever address it was given
            self._check_host(request, remote)
        caller = ANONYMOUS if public else self._authenticate(request)
        if remote and caller is OWNER and not self._parts.config.remote_owner_token:
            advice = "The remote listener takes only Service Tokens, unless remoteOwnerToken is set."
            raise unauthorized(advice)
        cap = None if caller is OWNER else self._parts.config.max_connections_per_token
        has_place = public or request.claim_place(caller.id, cap)
        operation, path = self._router.match(request.method, request.path)
        if not has_place and operation.id not in URGENT:
            raise _too_many_connections(caller)
        dispatch = partial(self._dispatch, caller, operation, path, remote)
        if public or caller is OWNER:
            return await dispatch(request)
        checked = partial(self._parts.access.serve, caller, operation, path, dispatch=dispatch)
        return await self._caps.serve(caller.id, operation, request, checked)

    async def _dispatch(
        self, caller: Caller, operation: Operation, path: dict[str, str], remote: bool, request: Request
    ) -> Response | Deferred:
        # A health probe may add a query of its own, to get past a cache.
        query = {} if caller is ANONYMOUS else operation.parse_query(request.query)
        body = None if caller is ANONYMOUS or operation.takes_bytes else parse_body(await request.body())
        if not operation.takes_body and caller is not ANONYMOUS:
            operation.check_body(body)  # it has no fields, so any is unknown
        call = Call(caller, operation, path, query, request.headers, body, remote, request.piece)
        try:
            return await self._handlers[operation.id](self._parts, call)
        except StorageError as error:
            raise Refusal(507, "storage_failed", f"The change was not stored, because {error}.") from None

    def _check_host(self, request: Request, remote: bool) -> None:
        """A web page can reach us by pointing its own name at our address, but cannot forge the Host."""
        host = request.headers.get("host", "localhost")
        if _is_local(host):
            return
        if not remote:
            raise Refusal(403, "forbidden_host", "The Host must be a loopback address.")
        if _host_name(host).lower().removesuffix(".") not in self._remote_hosts:
            raise Refusal(403, "forbidden_host", "The Host must be one of the config's remoteHosts.")

    def _authenticate(self, request: Request) -> Caller:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        secret = token.strip() if scheme.lower() == "bearer" else ""
        if any(hmac.compare_digest(secret.encode("latin-1"), token) for token in self._owner_tokens):
            return OWNER
        return self._parts.access.authenticate(secret)


def _too_many_connections(caller: Caller) -> Refusal:
    advice = "The Runtime has as many connections open as its limit on descriptors allows."
    if caller is not OWNER:
        advice = "The Service Token has as many connections open as it may (maxConnectionsPerToken)."
    return Refusal(429, "too_many_connections", advice, RETRY_SOON)


@lru_cache(maxsize=16)
def _is_local(host: str) -> bool:
    return is_loopback(_host_name(host))


def _host_name(host: str) -> str:
    """A Host header without its port, or "" if it is malformed."""
    return (name[1] or name[2]) if (name := _HOST.fullmatch(host)) else ""
