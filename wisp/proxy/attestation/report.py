"""NEAR AI's attestation protocol: the request for a quote, its two shapes of answer, and the model list."""

from typing import NamedTuple

from wisp import jsontext
from wisp.proxy.attestation.gate import Scope
from wisp.proxy.attestation.tdx import Rejected

MAX_BYTES = 8 * 2**20  # a model host adds its event log and GPU evidence, twice over
MODEL_LIST = "/model/list?limit=1000"  # a page holds 100 unless told otherwise; the whole is a few dozen


class Report(NamedTuple):
    scope: Scope
    quote: bytes
    signer: bytes


def path(nonce: bytes) -> str:
    return f"/attestation/report?nonce={nonce.hex()}&signing_algo=ecdsa&include_tls_fingerprint=true"


def parse(status: int, body: bytes) -> Report:
    """Raises Rejected. The answer repeats the nonce and the TLS key, but only the quote's word counts."""
    if status in (404, 405):
        raise Rejected(f"the endpoint has no attestation route (HTTP {status})")
    if status != 200:
        raise Rejected(f"the attestation route answered HTTP {status}, and no quote")
    try:
        answer = jsontext.loads(body)
        gateway = answer.get("gateway_attestation")
        fields = gateway or answer
        quote = bytes.fromhex(fields["intel_quote"].removeprefix("0x"))
        signer = bytes.fromhex(fields["signing_address"].removeprefix("0x"))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Rejected("the endpoint has no attestation route that answers with a readable quote") from None
    return Report(Scope.GATEWAY if gateway else Scope.MODEL, quote, signer)


def verifiable_models(body: bytes) -> frozenset[str]:
    """The models that a gateway says it serves from enclaves, without aliases. Raises ValueError."""
    try:
        return frozenset(
            model["modelId"]
            for model in jsontext.loads(body)["models"]
            if (model.get("metadata") or {}).get("verifiable") is True
        )
    except (LookupError, TypeError, AttributeError):
        raise ValueError("not a model list") from None
