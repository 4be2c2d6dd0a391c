"""Requests to the presets' own addresses, which a tunnel leads to the scripted proxy."""

import base64
import ssl
from urllib.parse import urlsplit

import pytest
import trustme

from tests.support.proxy import Exchange, Proxy
from wisp.proxy.providers import PROVIDERS

PDF = "data:application/pdf;base64," + base64.b64encode(b"%PDF-1.4\n\xff\xfe").decode()
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()


class Tunnel(Exchange):
    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        with self.server.context.wrap_socket(self.connection, server_side=True) as secured:
            self.server.connections.append(secured)
            Tunnel(secured, self.client_address, self.server)
        self.close_connection = True

    def do_GET(self):
        self.answer(200, {"data": self.server.models})


@pytest.fixture
def hosted():
    server = Proxy(handler=Tunnel)
    yield server
    server.close()


@pytest.fixture
def start_at(prepare, hosted, tmp_path):
    def start_at(url, **config):
        authority, hosted.context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(urlsplit(url).hostname).configure_cert(hosted.context)
        authority.cert_pem.write_to_path(pem := tmp_path / "ca.pem")
        wisp = prepare(proxyUrl=url, attestationMode="off", requireLogin=False, **config)
        wisp.env = {name: value for name, value in wisp.env.items() if not name.upper().endswith("_PROXY")}
        wisp.env |= {"HTTPS_PROXY": hosted.url.removesuffix("/v1"), "SSL_CERT_FILE": str(pem)}
        return wisp.start()

    return start_at


def limits_in(request):
    return {name: value for name, value in request.items() if name.startswith("max_")}


@pytest.mark.parametrize(
    ("url", "stated", "sent"),
    [
        (PROVIDERS["groq"].url, {"max_completion_tokens": 16384}, {"max_completion_tokens": 16384}),
        (PROVIDERS["mistral"].url, {"max_context_length": 262144}, {"max_tokens": 32000}),
        (PROVIDERS["mistral"].url, {"max_context_length": 32768}, {"max_tokens": 8192}),
        (PROVIDERS["deepseek"].url + "/v1", {}, {"max_tokens": 32000}),
        (PROVIDERS["openrouter"].url, {"context_length": 200000}, {}),
    ],
)
def test_a_limit_is_sent_where_the_providers_own_would_cut_a_long_file(start_at, hosted, url, stated, sent):
    hosted.models = [{"id": "m", **stated}]
    start_at(url).run()
    assert limits_in(hosted.requests[-1]) == sent


@pytest.mark.parametrize(("limit", "sent"), [(500, {"max_tokens": 500}), (None, {})])
def test_the_owners_limit_takes_the_place_of_the_presets(start_at, hosted, limit, sent):
    start_at(PROVIDERS["groq"].url, modelParams={"max_tokens": limit}).run()
    assert limits_in(hosted.requests[-1]) == sent


@pytest.mark.parametrize(
    ("provider", "part"),
    [
        ("gemini", {"type": "image_url", "image_url": {"url": PDF}}),
        ("mistral", {"type": "document_url", "document_url": PDF, "document_name": "a.pdf"}),
    ],
)
def test_a_pdf_goes_in_the_form_that_its_provider_takes(start_at, hosted, provider, part):
    start_at(PROVIDERS[provider].url).run([{"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}])
    assert part in hosted.messages[1]["content"]


def test_an_images_bytes_decide_its_media_type(wisp, proxy):
    wisp.run([{"type": "image_url", "image_url": {"url": f"data:image/webp;base64,{PNG}"}}])
    assert proxy.messages[1]["content"][-1]["image_url"]["url"] == f"data:image/png;base64,{PNG}"
