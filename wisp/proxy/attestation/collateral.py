"""Collateral: Intel's signed statements of which platforms are current and which certificates are revoked.

dcap-qvl has a fetcher of its own, but it can crash the interpreter at exit, follows a URL taken from a
certificate that is not yet verified, and reports an outage as it reports a forgery.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import unquote

import anyio

from wisp.failures import WispError
from wisp.http import der
from wisp.http.client import Client
from wisp.http.connection import Origin, TransportError
from wisp.text import jsontext

TIMEOUT = 20
MAX_BYTES = 4 * 2**20

_INTEL_PCS = "api.trustedservices.intel.com"
# Intel's PCS has no route for this list. Despite its name, the file is the CRL that Intel's root points to.
_INTEL_ROOT_CRL = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"


class CollateralUnavailable(WispError):
    """No usable collateral, which says nothing about the quote: a Transport Failure."""


@dataclass(frozen=True, slots=True)
class Collateral:
    """The fields have dcap-qvl's names. Signatures are checked with the quote, not here."""

    pck_crl_issuer_chain: str
    root_ca_crl: bytes
    pck_crl: bytes
    tcb_info_issuer_chain: str
    tcb_info: str
    tcb_info_signature: bytes
    qe_identity_issuer_chain: str
    qe_identity: str
    qe_identity_signature: bytes

    def check_dates(self, now: int) -> None:
        """Checked before dcap-qvl runs, since it reports stale collateral as it does a bad quote."""
        try:
            periods = {
                "TCB info": _period(self.tcb_info),
                "QE identity": _period(self.qe_identity),
                "PCK revocation list": der.crl_period(self.pck_crl),
                "root revocation list": der.crl_period(self.root_ca_crl),
            }
        except (ValueError, LookupError, TypeError):
            raise CollateralUnavailable("the collateral has no readable dates") from None
        moment = datetime.fromtimestamp(now, UTC)
        for name, (start, end) in periods.items():
            if moment < start:
                raise CollateralUnavailable(
                    f"the collateral's {name} is dated in the future: check this clock"
                )
            if moment >= end:
                raise CollateralUnavailable(f"the collateral's {name} has expired")


def locations(service: str, fmspc: str, ca: str) -> list[str]:
    """Where the PCK CRL, the TCB info, the QE identity and the root CRL are, in that order."""
    # Intel's own tools are configured with the longer form.
    base = re.sub("/(sgx|tdx)/certification/v4$", "", service.rstrip("/"))
    sgx, tdx = f"{base}/sgx/certification/v4", f"{base}/tdx/certification/v4"
    return [
        f"{sgx}/pckcrl?ca={ca}&encoding=der",
        f"{tdx}/tcb?fmspc={fmspc}&update=standard",
        f"{tdx}/qe/identity?update=standard",
        _INTEL_ROOT_CRL if Origin.of(base).host == _INTEL_PCS else f"{sgx}/rootcacrl",
    ]


async def fetch(client: Client, service: str, fmspc: str, ca: str) -> Collateral:
    """Ask Intel's PCS or a PCCS about the platform family `fmspc`. Raises CollateralUnavailable."""
    pck_url, tcb_url, qe_url, root_url = locations(service, fmspc, ca)
    try:
        with anyio.fail_after(TIMEOUT):
            pck_crl, pck_headers = await _get(client, pck_url)
            tcb, tcb_headers = await _get(client, tcb_url)
            qe, qe_headers = await _get(client, qe_url)
            root_crl, _ = await _get(client, root_url)
    except TimeoutError:
        raise CollateralUnavailable("the collateral service took too long") from None
    except TransportError as error:
        raise CollateralUnavailable(f"the collateral could not be fetched: {error}") from None
    try:
        return Collateral(
            unquote(pck_headers["sgx-pck-crl-issuer-chain"]),
            root_crl if root_url == _INTEL_ROOT_CRL else bytes.fromhex(root_crl.decode()),
            pck_crl,
            unquote(tcb_headers.get("sgx-tcb-info-issuer-chain") or tcb_headers["tcb-info-issuer-chain"]),
            *_signed(tcb, "tcbInfo"),
            unquote(qe_headers["sgx-enclave-identity-issuer-chain"]),
            *_signed(qe, "enclaveIdentity"),
        )
    except (ValueError, LookupError, TypeError):
        raise CollateralUnavailable("the collateral service's answer cannot be read") from None


async def _get(client: Client, url: str) -> tuple[bytes, dict[str, str]]:
    async with client.request("GET", url) as response:
        if response.status != 200:
            raise CollateralUnavailable(f"the collateral service answered HTTP {response.status}")
        return await response.read(MAX_BYTES), response.headers


def _signed(body: bytes, name: str) -> tuple[str, bytes]:
    """Intel signs the member's text without whitespace, with its keys in the order given."""
    answer = jsontext.loads(body)
    return jsontext.dumps(answer[name]), bytes.fromhex(answer["signature"])


def _period(document: str) -> tuple[datetime, datetime]:
    fields = jsontext.loads(document)
    start, end = (datetime.fromisoformat(fields[name]) for name in ("issueDate", "nextUpdate"))
    if not (start.tzinfo and end.tzinfo):
        raise ValueError("no time zone")
    return start, end
