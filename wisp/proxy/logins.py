"""login.json, which keeps one login for each origin. A `Login` is given its own origin's and no other."""

from functools import cached_property

import anyio

from wisp.config import Config
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.oauth.credential import Credential, StoredLogin
from wisp.proxy.login import Login, environment_key, origin_of
from wisp.store.secrets import SecretFile
from wisp.text.jsontext import Json

FILE = "login.json"


class LoginFile:
    """It is read when a login is first needed, which raises ConfigError if it is damaged."""

    def __init__(self, home: str) -> None:
        self._file = SecretFile(home, FILE)
        self._writing = anyio.Lock()
        self._stored: dict[Origin | None, StoredLogin[Origin | None]] = {}

    def at(self, origin: Origin | None) -> StoredLogin[Origin | None]:
        if origin not in self._stored:
            fields = self._origins.get(str(origin)) if origin else None
            try:
                credential = None if fields is None else Credential.from_json(fields)
            except (ValueError, TypeError, OverflowError, AttributeError):
                raise self._file.damaged() from None
            self._stored[origin] = StoredLogin(self._persist, credential, origin)
        return self._stored[origin]

    def has_login(self, origin: Origin) -> bool:
        return str(origin) in self._origins

    @cached_property
    def _origins(self) -> Json:
        document = self._file.read()
        if "origin" in document:  # before 0.3, the file was one login
            return {str(document.pop("origin")): document}
        if not isinstance(origins := document.get("origins", {}), dict):
            raise self._file.damaged()
        return origins

    async def _persist(self, credential: Credential | None, origin: Origin | None) -> None:
        async with self._writing:
            origins = {name: fields for name, fields in self._origins.items() if name != str(origin)}
            if credential:
                origins[str(origin)] = credential.to_json()
            await self._file.write({"origins": origins})
            self._origins = origins


class Logins:
    """Channels to one origin share a Login. Two would each spend the same refresh token."""

    def __init__(self, config: Config, client: Client) -> None:
        self.file = LoginFile(config.wisp_home)
        self._environment_origin = origin_of(config)  # WISP_API_KEY is for the proxy of the start alone
        self._client = client
        self._logins: dict[object, Login] = {}

    @cached_property
    def environment_key(self) -> Credential | None:
        return environment_key()

    def login_for(self, config: Config) -> Login:
        """Raises ConfigError."""
        origin = origin_of(config)
        terms = origin, config.require_login, config.login_issuer
        if terms not in self._logins:
            key = self.environment_key if origin and origin == self._environment_origin else None
            self._logins[terms] = Login(config, self._client, self.file.at(origin), key)
        return self._logins[terms]
