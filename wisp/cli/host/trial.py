"""Tries settings before a running Runtime is stopped for them."""

from wisp import config


def prepare(settings: config.Config) -> None:
    """Raise ConfigError for settings that a Runtime would refuse, and download an embedded model."""
    import anyio

    from wisp.http.client import Client as HttpClient
    from wisp.http.connection import Origin
    from wisp.proxy.channel import Channel
    from wisp.proxy.login import Login

    async def build() -> None:  # the constructors check the login and attestation settings, and send nothing
        client, origin = HttpClient(), Origin.of(settings.proxy_url) if settings.proxy_url else None
        Channel(settings, client, Login(settings, client, origin))

    anyio.run(build)
    if settings.remote_listen:
        from wisp.api import remote

        remote.check(settings)
    if settings.local_model:
        from wisp.proxy.local import model as local

        local.LocalModel(settings)
        local.fetch(settings.local_model)
