"""Login and refresh against oidc-provider-mock, an issuer that someone else wrote."""

import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest

from tests.support.counterparts import need
from tests.support.issuer import free_redirect_uri
from tests.support.proxy import error
from tests.support.runtime import eventually


def fetch(method, url, body=None, headers=None):
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        target = urlsplit(url)._replace(scheme="", netloc="").geturl()
        connection.request(method, target, body, headers or {})
        return connection.getresponse()


@pytest.fixture
def issuer():
    need(find_spec("oidc_provider_mock"), "oidc-provider-mock is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def listening():
        assert server.poll() is None
        with suppress(ConnectionError):
            return fetch("GET", url)

    with subprocess.Popen([sys.executable, "-m", "oidc_provider_mock", "--port", str(port)]) as server:
        try:
            eventually(listening)
            yield url
        finally:
            server.kill()


def test_a_login_and_its_refreshes_give_tokens_that_the_issuer_honours(start, proxy, issuer):
    settings = {"loginIssuer": issuer, "loginClientSecret": "secret", "loginRedirectUri": free_redirect_uri()}
    wisp = start("login_required", requireLogin=True, **settings)
    link = wisp.post("/v1/auth/login", {"manual": False})["url"]
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert fetch("GET", fetch("POST", link, "sub=owner", form).headers["location"]).status == 200
    assert wisp.run()["status"] == "completed"

    bearers = [proxy.headers[-1]["authorization"]]
    for _ in range(2):
        assert fetch("GET", f"{issuer}/userinfo", None, {"authorization": bearers[-1]}).status == 200
        proxy.script(error(401))
        assert wisp.restart().run()["status"] == "completed"
        bearers.append(proxy.headers[-1]["authorization"])
    assert len(set(bearers)) == 3
