"""Trying settings before they are stored, on a channel that no Run uses and with no conversation.

Some catalogs need no key, and some leave models out. So where the settings name a model, it is also asked
for one word.
"""

import anyio

from wisp.config import Config
from wisp.failures import Reason, Refusal, RunFailure
from wisp.http.client import Client
from wisp.proxy.attestation.ledger import Ledger
from wisp.proxy.channel import Channel
from wisp.proxy.login import trial_login
from wisp.records.messages import Message, Role
from wisp.records.model import ModelRequest

TIMEOUT_SECONDS = 120
_MESSAGE = Message(0, Role.USER, "Answer with one word.", 0)


class NeedsLogin(Exception):
    """The proxy has refused the token, or there was none and it needs one."""


async def try_settings(config: Config, token: str | None, client: Client, ledger: Ledger) -> None:
    """No bearer but `token` is sent. Raises ConfigError, NeedsLogin or Refusal."""
    config = config.changed({"llmMaxRetries": 0, "loginIssuer": None})  # someone is waiting
    channel = Channel(config, client, trial_login(config, client, token), ledger)
    if channel.login.missing:
        raise NeedsLogin
    failure: RunFailure | None = RunFailure(Reason.NETWORK, f"no answer within {TIMEOUT_SECONDS} s")
    with anyio.move_on_after(TIMEOUT_SECONDS):
        async with anyio.create_task_group() as tasks:
            if channel.attestor:
                tasks.start_soon(channel.attestor.run)
                await channel.attestor.refresh()
            failure = await _ask(channel)
            tasks.cancel_scope.cancel()
    if channel.login.missing:
        raise NeedsLogin
    if failure and failure.reason is Reason.ATTESTATION_BLOCKED:
        raise Refusal(502, "attestation_failed", f"{failure} Nothing was changed.")
    if failure:
        raise Refusal(502, "trial_failed", f"{failure} Nothing was changed.")


async def _ask(channel: Channel) -> RunFailure | None:
    await channel.probe()
    catalog = channel.monitor.catalog
    if not (catalog.default if catalog else channel.config.model):
        return channel.monitor.error
    try:
        model, params = await channel.choose(None), channel.config.model_params
        await channel.complete(
            ModelRequest(model.id, "", [_MESSAGE], (), params, output_limit=model.output_limit)
        )
    except RunFailure as failure:
        return failure.copy()
    return None
