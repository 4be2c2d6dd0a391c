"""Changing the model of a Runtime that is running: plan, try, store, and only then switch.

The new settings are read from the edited config file as the next start will read them, so a restart never
brings a different proxy. The key is stored before the config: a kill between the two leaves the old
settings, and a working key that only its own origin can get.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync

from wisp import config, config_file, home, log
from wisp.config import Config
from wisp.failures import ConfigError, Refusal, RunFailure, StorageError, invalid
from wisp.oauth.credential import Credential
from wisp.proxy import choice
from wisp.proxy.channels import Channels
from wisp.proxy.providers import Provider
from wisp.proxy.trial import NeedsLogin, try_settings
from wisp.text.jsontext import Json

LOCK_SECONDS = 5  # how long to wait for a command that is editing the config


class _Plan(NamedTuple):
    settings: Json  # all that concern the proxy
    dropped: list[str]
    restart_needed: bool  # the file has other changes too, which only a start applies


class Switcher:
    """`flags` are those that the Runtime was started with."""

    def __init__(self, channels: Channels, flags: Json) -> None:
        self.on_switch: Callable[[], None] = lambda: None  # it is called in a thread
        self.restart_needed = False
        self._channels = channels
        self._flags = flags
        self._one_at_a_time = anyio.Lock()

    async def switch(self, given: Json, provider: Provider | None, key: Credential | None) -> list[str]:
        """Gives the keys that were dropped. After Refusal or StorageError, nothing has changed."""
        async with self._one_at_a_time:
            running = self._channels.current.config
            make_plan = partial(self._plan, running, given, provider)
            try:
                plan = await run_sync(lambda: make_plan(_read(running.file)))
                wanted = running.changed(plan.settings)
                await self._try(wanted, key)
                channel = self._channels.build(wanted)
            except ConfigError as error:
                raise invalid(f"Nothing was changed, because {error}.") from None
            with anyio.CancelScope(shield=True):
                async with channel.login.replacing(key):
                    plan = await run_sync(_store, running.file, make_plan, plan)
                self._channels.switch_to(channel)
                self.restart_needed = plan.restart_needed
                log.info("model.switched")
                try:
                    await run_sync(self.on_switch)
                except StorageError as error:  # too late to refuse: the change is stored and in use
                    log.error("model.unannounced", detail=str(error))
            return plan.dropped

    def _plan(self, running: Config, given: Json, provider: Provider | None, values: Json) -> _Plan:
        """Edit the file's `values`. Raises Refusal, or ConfigError for settings that cannot work."""
        location = home.Location(running.wisp_home, running.file)
        edit = choice.edit_for(values, given, provider)
        if overridden := sorted(edit.keys & config.overrides(self._flags).keys()):
            raise _conflict(f"a flag or a variable of the Runtime sets {' and '.join(overridden)}")
        try:
            before = config.combine(values, location, self._flags)
        except ConfigError as error:
            raise _conflict(str(error)) from None
        if "proxyUrl" not in edit.written:
            if before.proxy_url != running.proxy_url:  # so it is unclear which proxy the key is for
                raise _conflict("the config's proxyUrl has changed since the Runtime started")
            if not running.proxy_url:
                raise invalid("Send provider or proxyUrl, since no proxy is in use.")
        dropped = edit.apply(values)
        after = config.combine(values, location, self._flags)
        others = config.KEYS.keys() - choice.SERVER_KEYS
        return _Plan(
            after.values(choice.SERVER_KEYS), [*dropped], after.values(others) != running.values(others)
        )

    async def _try(self, wanted: Config, key: Credential | None) -> None:
        channels, ledger = self._channels, self._channels.ledger
        login = channels.logins.login_for(wanted)
        await channels.run_login(login)
        try:
            token = key.token if key else await login.token()
        except RunFailure as failure:
            raise Refusal(502, "trial_failed", f"{failure} Nothing was changed.") from None
        if not token and channels.logins.environment_key:
            raise _conflict("this proxy has no login, so the next start would send it WISP_API_KEY")
        running = channels.current.config
        is_same = choice.server(wanted.proxy_url or "") == choice.server(running.proxy_url or "")
        if is_same and running.attestation_mode == "off":
            ledger = ledger.unsaved()  # a quote on record would keep the present config from starting
        try:
            await try_settings(wanted, token, channels.client, ledger)
        except NeedsLogin:
            if key:
                refused = "The proxy refuses this key (HTTP 401), so nothing was changed."
                raise Refusal(400, "login_refused", refused) from None
            raise Refusal(400, "login_required", "The proxy needs a key, so nothing was changed.") from None
        finally:
            if is_same:  # the trial may have brought a new verdict
                channels.current.monitor.probe_soon()


def _read(file: str) -> Json:
    try:
        return home.read_config(file)
    except ConfigError as error:
        raise _conflict(str(error)) from None


def _store(file: str, make_plan: Callable[[Json], _Plan], tried: _Plan) -> _Plan:
    """The file is read again, so that whatever was saved in it during the trial is kept."""
    try:
        with config_file.editing(file, create=True, patience=LOCK_SECONDS) as values:
            plan = make_plan(values)
            if plan.settings != tried.settings:
                raise _conflict("the config's model settings changed during the trial")
    except ConfigError as error:
        raise _conflict(str(error)) from None
    except OSError as error:
        raise StorageError(f"{file} cannot be written: {error.strerror}") from None
    return plan


def _conflict(cause: str) -> Refusal:
    return Refusal(409, "config_conflict", f"Nothing was changed, because {cause}.")
