"""A strict OpenID issuer on loopback: it enforces PKCE, rotates refresh tokens, and punishes their reuse."""

import base64
import hashlib
import json
import secrets
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus, urlencode, urlsplit


def free_redirect_uri():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"http://127.0.0.1:{free.getsockname()[1]}/callback"


class Issuer:
    def __init__(self, client_id="wisp", secret=None):
        self.client_id, self.secret = client_id, secret
        self.lifetime = 3600
        self.rotates = True
        self.metadata = {}  # laid over the discovery document
        self.redirects = {}  # (status, location) by path
        self.metadata_path = "/.well-known/openid-configuration"
        self.not_found = 404, {}
        self.scripted = []  # (status, body) answers that the token endpoint gives first
        self.down = False
        self.gate = threading.Event()  # while it is clear, the token endpoint acts but does not answer
        self.gate.set()
        self.asked = threading.Event()
        self.grants = []  # the grant type of each token request
        self.access_tokens = []
        self.refresh_tokens = []
        self.live = set()  # the refresh tokens that still work
        self._codes = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()

    def approve(self, url):
        """Be the user who opens `url` and agrees. Gives the address that the browser is sent to."""
        fields = dict(parse_qsl(urlsplit(url).query))
        assert url.startswith(f"{self.url}/authorize?")
        assert (fields["response_type"], fields["code_challenge_method"]) == ("code", "S256")
        assert fields["client_id"] == self.client_id
        code = secrets.token_urlsafe()
        self._codes[code] = fields
        return self._redirect(fields, code=code)

    def deny(self, url):
        return self._redirect(dict(parse_qsl(urlsplit(url).query)), error="access_denied")

    def _redirect(self, fields, **answer):
        iss = self.metadata.get("issuer", self.url)
        return f"{fields['redirect_uri']}?{urlencode({**answer, 'state': fields['state'], 'iss': iss})}"

    def answer(self, path, authorization, form):
        if path == self.metadata_path:
            names = {"authorization": "authorize", "token": "token", "revocation": "revoke"}
            endpoints = {f"{name}_endpoint": f"{self.url}/{at}" for name, at in names.items()}
            return 200, {"issuer": self.url, **endpoints, **self.metadata}
        if path not in ("/token", "/revoke"):
            return self.not_found
        if self._client(authorization, form) != (self.client_id, self.secret):
            return 401, {"error": "invalid_client"}
        if path == "/revoke":
            self.live.discard(form["token"])
            return 200, {}
        self.grants.append(form["grant_type"])
        answer = self.scripted.pop(0) if self.scripted else self._grant(form)
        self.asked.set()
        self.gate.wait()
        return answer

    def _client(self, authorization, form):
        methods = self.metadata.get("token_endpoint_auth_methods_supported", ["client_secret_basic"])
        if authorization and "client_secret_basic" in methods:
            pair = base64.b64decode(authorization.removeprefix("Basic ")).decode()
            return tuple(map(unquote_plus, pair.split(":")))
        return form.get("client_id"), form.get("client_secret") if "client_secret_post" in methods else None

    def _grant(self, form):
        refusal = 400, {"error": "invalid_grant", "error_description": f"not accepted: {form}"}
        first = form["grant_type"] == "authorization_code"
        if first:
            asked = self._codes.pop(form["code"], None)
            digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
            if (
                not asked
                or not 43 <= len(form.get("code_verifier", "")) <= 128
                or asked["code_challenge"] != base64.urlsafe_b64encode(digest).decode().rstrip("=")
                or asked["redirect_uri"] != form.get("redirect_uri")
            ):
                return refusal
        elif form["refresh_token"] not in self.live:
            self.live.clear()
            return refusal
        self.access_tokens.append(f"access-{secrets.token_hex(8)}")
        tokens = {"access_token": self.access_tokens[-1], "token_type": "Bearer", "expires_in": self.lifetime}
        if first or self.rotates:
            self.refresh_tokens.append(f"refresh-{secrets.token_hex(8)}")
            self.live.discard(form.get("refresh_token"))
            self.live.add(self.refresh_tokens[-1])
            tokens["refresh_token"] = self.refresh_tokens[-1]
        return 200, tokens


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server.issuer
        form = dict(parse_qsl(self.rfile.read(int(self.headers.get("content-length", 0))).decode()))
        if issuer.down:
            return
        status, answer = issuer.answer(self.path, self.headers.get("authorization"), form)
        body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        status, location = issuer.redirects.get(self.path, (status, None))
        self.send_response(status)
        if location:
            self.send_header("location", location)
        self.send_header("content-length", str(len(body)))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass
