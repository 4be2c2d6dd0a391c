"""The Runtime itself: its state, its document, its models and its metrics."""

from itertools import chain

from wisp import __version__, metrics
from wisp.api import attestation
from wisp.api.handler import Call, Parts, listing_by
from wisp.http.server import Response, json_response
from wisp.records.states import State, Verdict
from wisp.store.health import storage_error
from wisp.text.jsontext import Json

_VERDICTS = ("off", *Verdict)


async def get_health(wisp: Parts, _: Call) -> Response:
    health: Json = {"status": wisp.channel.monitor.state, "version": __version__, "kind": wisp.kind}
    if wisp.updates.newer:
        health["update"] = {"version": wisp.updates.newer}
    return json_response(health)


async def get_ready(wisp: Parts, _: Call) -> Response:
    unwritable, state = await storage_error(wisp.store), wisp.channel.monitor.state
    flags: Json = {
        "ready": state is State.READY and not unwritable,
        "proxyResolved": wisp.channel.monitor.catalog is not None,
        "proxyFailed": state is State.PROXY_FAILED,
        "attestationFailed": state is State.ATTESTATION_FAILED,
        "storageFailed": bool(unwritable),
    }
    if unwritable:
        flags["storageError"] = unwritable
    return json_response(flags, 200 if flags["ready"] else 503)


async def get_openapi(wisp: Parts, _: Call) -> Response:
    return json_response(wisp.document | {"info": wisp.document["info"] | {"version": __version__}})


async def list_models(wisp: Parts, call: Call) -> Response:
    if wisp.channel.monitor.state is State.READY:  # in any other state it is being probed already
        with wisp.channels.lease() as channel:
            await channel.probe()
    catalog, error = wisp.channel.monitor.catalog, wisp.channel.monitor.error
    models = [
        {
            "id": model.id,
            "contextWindowTokens": model.context_window,
            "contextWindowGuessed": model.window_guessed,
            "contextWindowAsked": model.cuts_input,
            "supportsTools": model.supports_tools,
        }
        for model in (catalog.models if catalog else ())
    ]
    default = catalog.default if catalog else wisp.channel.config.model
    reason = str(error) if error else None
    has_proxy = bool(wisp.channel.config.proxy_url or wisp.channel.config.local_model)
    return listing_by(
        "id", call, "models", models, defaultModel=default, stateReason=reason, hasProxy=has_proxy
    )


async def get_metrics(wisp: Parts, _: Call) -> Response:
    state, verdict = wisp.channel.monitor.state, attestation.view(wisp)["verdict"]
    pending = sum(wisp.store.webhooks.health(each.id).pending for each in wisp.store.webhooks.all)
    lines = chain(
        metrics.one_of("wisp_state", "The Runtime's state.", "state", State, state),
        metrics.one_of("wisp_attestation_verdict", "The gate's verdict.", "verdict", _VERDICTS, verdict),
        metrics.gauge("wisp_runs_running", "Runs that are working.", wisp.executor.running),
        metrics.gauge("wisp_runs_parked", "Runs that wait for a decision.", len(wisp.executor.parked)),
        metrics.gauge("wisp_queue_depth", "Runs that wait for their turn.", wisp.executor.queued),
        metrics.gauge("wisp_webhook_deliveries_pending", "Deliveries that wait to be sent.", pending),
        *(metric.lines() for metric in metrics.RECORDED),
    )
    return Response(200, "".join(f"{line}\n" for line in lines).encode(), metrics.CONTENT_TYPE)
