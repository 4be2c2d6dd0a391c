"""A stand-in for a Telegram data centre on loopback: MTProto 2.0 with a key that both ends already have.

A session string names its server, so the Connector and Telethon run against this unchanged.
"""

import os
import socketserver
import struct
import threading
import time
from datetime import UTC, datetime
from hashlib import sha256
from zlib import crc32

from telethon import functions, password, sessions, types, utils
from telethon.crypto import AES, AuthKey
from telethon.extensions import BinaryReader
from telethon.network.mtprotostate import MTProtoState
from telethon.tl.core import GzipPacked, MessageContainer, RpcResult
from telethon.tl.tlobject import TLRequest

API_ID, API_HASH, CODE = 12345, "0123456789abcdef0123456789abcdef", "24680"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
HANG_UP, SILENCE = object(), object()

ME = types.User(100, is_self=True, access_hash=1, first_name="Owner")
FRIEND = types.User(200, access_hash=2, first_name="Friend", username="a_friend")
# Its bare id is the friend's, which Telegram allows.
GROUP = types.Chat(200, "Team", types.ChatPhotoEmpty(), 2, NOON, 1)
NEWS = types.Channel(300, "News", types.ChatPhotoEmpty(), NOON, broadcast=True, access_hash=3)
PARTIES = {"users": [ME, FRIEND], "chats": [GROUP, NEWS]}


def message(id, chat, text, sender=None, **fields):
    sender = sender and utils.get_peer(sender)
    return types.Message(id, utils.get_peer(chat), NOON, text, from_id=sender, **fields)


class Telegram(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.key = AuthKey(os.urandom(256))
        self.signed_in = True
        self.password = None
        self.messages = []
        self.requests = []
        self.scripted = {}  # request type -> answers to give first
        self._arrival = threading.Condition()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def env(self):
        session = sessions.StringSession()
        session.set_dc(2, *self.server_address)
        session.auth_key = self.key
        return {
            "TELEGRAM_API_ID": str(API_ID),
            "TELEGRAM_API_HASH": API_HASH,
            "TELEGRAM_SESSION": session.save(),
        }

    def received(self, kind):
        return [request for request in self.requests if isinstance(request, kind)]

    def wait_for(self, kind):
        with self._arrival:
            assert self._arrival.wait_for(lambda: self.received(kind), 30)

    def answer(self, request):
        with self._arrival:
            self.requests.append(request)
            self._arrival.notify_all()
        if self.scripted.get(type(request)):
            return self.scripted[type(request)].pop(0)
        match request:
            case functions.help.GetConfigRequest():
                return types.NearestDc("", 2, 2)  # Telethon waits for an answer, and does not look at it
            case functions.auth.SendCodeRequest():
                return types.auth.SentCode(types.auth.SentCodeTypeApp(5), "code-hash")
            case functions.auth.SignInRequest() if request.phone_code != CODE:
                return types.RpcError(400, "PHONE_CODE_INVALID")
            case functions.auth.SignInRequest() if self.password:
                return types.RpcError(401, "SESSION_PASSWORD_NEEDED")
            case functions.account.GetPasswordRequest():
                self._srp = _Srp(self.password)
                return self._srp.challenge
            case functions.auth.CheckPasswordRequest() if not self._srp.accepts(request.password):
                return types.RpcError(400, "PASSWORD_HASH_INVALID")
            case functions.auth.SignInRequest() | functions.auth.CheckPasswordRequest():
                self.signed_in = True
                return types.auth.Authorization(ME)
        return self._as_account(request) if self.signed_in else types.RpcError(401, "AUTH_KEY_UNREGISTERED")

    def _as_account(self, request):
        match request:
            case functions.users.GetUsersRequest():
                return struct.pack("<Ii", 0x1CB5C415, 1) + bytes(ME)  # a vector of one
            case functions.updates.GetStateRequest():
                return types.updates.State(1, 1, NOON, 1, 0)
            case functions.updates.GetDifferenceRequest():
                return types.updates.DifferenceEmpty(NOON, 1)
            case functions.messages.GetDialogsRequest():
                dialogs = [dialog(chat, unread) for unread, chat in enumerate([FRIEND, GROUP, NEWS])]
                return types.messages.Dialogs(dialogs, [], **PARTIES)
            case functions.contacts.ResolveUsernameRequest(username=FRIEND.username):
                return types.contacts.ResolvedPeer(utils.get_peer(FRIEND), **PARTIES)
            case functions.contacts.ResolveUsernameRequest():
                return types.RpcError(400, "USERNAME_NOT_OCCUPIED")
            case (
                functions.messages.GetHistoryRequest()
                | functions.messages.SearchRequest()
                | functions.messages.SearchGlobalRequest()
            ):
                return self._find(request)
            case functions.messages.SendMessageRequest():
                return types.UpdateShortSentMessage(900, 2, 1, NOON, out=True)
        return types.RpcError(400, "METHOD_INVALID")

    def _find(self, request):
        peer = getattr(request, "peer", None)
        chat = peer and utils.get_peer_id(ME if isinstance(peer, types.InputPeerSelf) else peer)
        found = [
            each
            for each in reversed(self.messages)
            if chat in (None, each.chat_id)
            and getattr(request, "q", "") in (getattr(each, "message", None) or "")
            and each.id < (request.offset_id or 2**31)
        ]
        return types.messages.MessagesSlice(len(found), found[: request.limit], topics=[], **PARTIES)


def dialog(chat, unread=0):
    return types.Dialog(utils.get_peer(chat), 0, 0, 0, unread, 0, 0, 0, types.PeerNotifySettings())


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        self.sent = 0
        while head := self.rfile.read(8):
            packet = self.rfile.read(struct.unpack("<ii", head)[0] - 8)[:-4]
            secret = MTProtoState._calc_key(self.server.key.key, packet[8:24], True)
            reader = BinaryReader(AES.decrypt_ige(packet[24:], *secret))
            _, session, message_id, _, _ = struct.unpack("<qqqii", reader.read(32))
            for request_id, request in _requests(message_id, reader.tgread_object()):
                answer = self.server.answer(request)
                if answer is HANG_UP:
                    return
                if answer is not SILENCE:
                    self._send(
                        session, struct.pack("<Iq", RpcResult.CONSTRUCTOR_ID, request_id) + bytes(answer)
                    )

    def _send(self, session, body):
        message_id = (int(time.time()) << 32) + 4 * self.sent + 1
        plain = struct.pack("<qqqii", 0, session, message_id, 2 * self.sent + 1, len(body)) + body
        plain += os.urandom(-(len(plain) + 12) % 16 + 12)
        key = self.server.key
        message_key = sha256(key.key[96:128] + plain).digest()[8:24]
        sealed = AES.encrypt_ige(plain, *MTProtoState._calc_key(key.key, message_key, False))
        packet = struct.pack("<iiQ", len(sealed) + 36, self.sent, key.key_id) + message_key + sealed
        self.wfile.write(packet + struct.pack("<I", crc32(packet)))
        self.sent += 1


def _requests(message_id, item):
    """The requests in a message, out of their containers and wrappers."""
    if isinstance(item, MessageContainer):
        for inner in item.messages:
            yield from _requests(inner.msg_id, inner.obj)
    elif isinstance(item, GzipPacked):
        yield from _requests(message_id, BinaryReader(item.data).tgread_object())
    elif isinstance(getattr(item, "query", None), TLRequest):
        yield from _requests(message_id, item.query)
    elif isinstance(item, TLRequest):
        yield message_id, item


class _Srp:
    """The server's half of the password check."""

    # Telethon takes seconds to test any prime but the one it knows.
    PRIME = next(c for c in password.check_prime_and_good.__code__.co_consts if isinstance(c, tuple))

    def __init__(self, secret):
        algo = types.PasswordKdfAlgoSHA256SHA256PBKDF2HMACSHA512iter100000SHA256ModPow
        self.algo = algo(b"salt one", b"salt two", 3, bytes(self.PRIME))
        self.p, self.b = _number(self.algo.p), _number(os.urandom(256))
        self.verifier = _number(password.compute_digest(self.algo, secret))
        k = _number(password.sha256(self.algo.p, _padded(3)))
        self.public = _padded((k * self.verifier + pow(3, self.b, self.p)) % self.p)
        self.challenge = types.account.Password(
            self.algo,
            types.SecurePasswordKdfAlgoUnknown(),
            b"",
            has_password=True,
            current_algo=self.algo,
            srp_B=self.public,
            srp_id=1,
        )

    def accepts(self, proof):
        digest = password.sha256
        u = _number(digest(proof.A, self.public))
        shared = pow(_number(proof.A) * pow(self.verifier, u, self.p), self.b, self.p)
        group = password.xor(digest(self.algo.p), digest(_padded(3)))
        salts = digest(self.algo.salt1), digest(self.algo.salt2)
        return digest(group, *salts, proof.A, self.public, digest(_padded(shared))) == proof.M1


def _number(data):
    return int.from_bytes(data)


def _padded(number):
    return number.to_bytes(256)
