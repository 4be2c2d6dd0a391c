import ssl

import anyio
import pytest

from wisp.http.connection import Origin
from wisp.proxy.attestation.ledger import Ledger, OriginRecord

pytest_plugins = ["tests.support.enclave"]


def refusal(wisp):
    served = wisp.cli("serve")
    assert (served.returncode, served.stderr.count("\n")) == (78, 1), served.stderr
    return served.stderr


def test_off_says_so_and_loads_no_verifier_nor_other_unused_parts(start):
    wisp = start(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert wisp.run()["status"] == "completed"
    assert wisp.post("/v1/attestation/refresh")["verdict"] == "off"
    assert "wisp.proxy.channel" in wisp.log
    assert "dcap_qvl" not in wisp.log and "wisp.proxy.attestation.attestor" not in wisp.log
    assert "wisp.tools.files.grep" not in wisp.log


def test_enforce_needs_https(prepare, enclave):
    assert "https" in refusal(prepare(**enclave.config | {"proxyUrl": enclave.url.replace("https", "http")}))


def test_enforce_needs_the_extra(prepare, enclave, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['dcap_qvl'] = None")
    wisp = prepare(**enclave.config)
    wisp.env["PYTHONPATH"] += f":{tmp_path}"
    assert "wisp-runtime[attest]" in refusal(wisp)


def test_a_root_that_is_missing_or_not_der_is_named(prepare, enclave, tmp_path):
    wisp = prepare(**enclave.config | {"attestationRootCa": str(tmp_path / "root.pem")})
    assert "root.pem cannot be read" in refusal(wisp)
    (tmp_path / "root.pem").write_text(ssl.DER_cert_to_PEM_cert(enclave.mint.root_der))
    assert "not a DER certificate" in refusal(wisp)


@pytest.mark.parametrize("state", ["ready", "attestation_failed"])
def test_off_is_refused_for_an_origin_that_has_shown_a_quote(start, enclave, proxy, state):
    pins = {} if state == "ready" else {"attestationMeasurements": []}
    wisp = start(state, env=enclave.environment, **enclave.config | pins)
    wisp.restart(proxyUrl=proxy.url, attestationMode="off").stop()
    wisp.configure(proxyUrl=enclave.url + "/other/path", attestationMode=None)
    assert "has shown this home a quote" in refusal(wisp)


def test_off_is_allowed_for_an_origin_that_offers_no_attestation(start, enclave):
    enclave.report = lambda nonce, key: 404
    wisp = start("attestation_failed", env=enclave.environment, **enclave.config)
    assert wisp.restart(attestationMode="off").run()["status"] == "completed"


@pytest.mark.parametrize("origins", ["[]", '{"x": 1}', '{"x": {"quoted": "no"}}'])
def test_a_damaged_record_stops_the_start_even_with_attestation_off(prepare, origins):
    wisp = prepare()
    (wisp.home / "attestation.json").write_text(f'{{"format": 1, "origins": {origins}}}')
    assert "attestation.json is damaged" in refusal(wisp)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("https://proxy.example/v1", "https://PROXY.example.:443/v2/", True),
        ("https://bücher.example", "https://xn--bcher-kva.example", True),
        ("https://[2001:db8::1]", "https://[2001:DB8:0::0001]:443", True),
        ("https://127.0.0.1:8443", "https://localhost:8443", True),
        ("https://proxy.example", "https://proxy.example:8443", False),
        ("https://proxy.example", "https://other.example", False),
    ],
)
def test_an_origin_is_remembered_however_it_is_spelled(tmp_path, first, second, same):
    record = OriginRecord(True, "forged")
    anyio.run(Ledger(str(tmp_path)).save, Origin.of(first), record)
    assert Ledger(str(tmp_path)).record(Origin.of(second)) == (record if same else OriginRecord())
    anyio.run(Ledger(str(tmp_path)).save, Origin.of("https://third.example"), OriginRecord(True))
    assert Ledger(str(tmp_path)).record(Origin.of(first)) == record
