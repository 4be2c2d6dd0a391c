"""Whether a config may start with its `attestationMode`, given what the home remembers of the proxy.

Every Runtime imports this file and the ledger; the rest of the package is imported only for `enforce`.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from wisp.config import Config
from wisp.failures import ConfigError
from wisp.http.client import Client
from wisp.http.connection import Origin
from wisp.proxy.attestation.ledger import Ledger

if TYPE_CHECKING:
    from wisp.proxy.attestation.attestor import Attestor
    from wisp.proxy.attestation.verifier import WithLogin


def attestor_for(
    config: Config, client: Client, ledger: Ledger, with_login: "WithLogin"
) -> "Attestor | None":
    """None when attestation is off. Raises ConfigError."""
    url = config.proxy_url
    if config.attestation_mode == "off":
        if url and ledger.record(Origin.of(url)).quoted:
            raise ConfigError(
                f"attestationMode cannot be off for {Origin.of(url)},"
                " which has shown this home a quote: set it to enforce"
            )
        return None
    needs = "attestationMode enforce needs"
    if not url or Origin.of(url).scheme != "https":
        raise ConfigError(f"{needs} an https proxyUrl, since a quote vouches for a TLS key")
    if not find_spec("dcap_qvl"):
        raise ConfigError(f"{needs} the extra `attest`: pip install 'wisp-runtime[attest]'")
    from wisp.proxy.attestation.attestor import Attestor

    return Attestor(config, client, ledger, with_login)
