import json

import pytest

from tests.support import enclave as enclaves
from tests.support.enclave import PINS


@pytest.fixture
def enclave(tmp_path):
    with enclaves.serve(tmp_path) as server:
        yield server


def test_with_nothing_pinned_it_prints_a_set_that_can_be_pasted(start, enclave):
    wisp = start(
        "attestation_failed", env=enclave.environment, **enclave.config | {"attestationMeasurements": []}
    )
    shown = wisp.cli("attestation")
    assert (shown.returncode, shown.stdout.split()[:2]) == (1, ["verdict", "rejected"])
    assert "add the set to attestationMeasurements" in shown.stderr

    wisp.restart(attestationMeasurements=[json.loads(shown.stdout[shown.stdout.index("{") :])])
    shown = wisp.cli("attestation")
    assert (shown.returncode, shown.stdout.split()[:2]) == (0, ["verdict", "verified"])
    assert shown.stderr == "Quotes are checked against attestationRootCa, not Intel's root.\n"


def test_refresh_attests_and_an_unpinned_application_is_warned_of(start, enclave):
    pins = {"attestationMeasurements": [PINS, {"mrTd": PINS["mrTd"]}]}
    wisp = start(env=enclave.environment, **enclave.config | pins)
    shown = wisp.cli("attestation", "--refresh", "--json")
    assert json.loads(shown.stdout) == wisp.get("/v1/attestation")
    assert len(enclave.reports) == 2
    assert "mrConfigId unpinned" in shown.stderr


def test_off_is_shown_and_is_no_failure(wisp):
    shown = wisp.cli("attestation")
    assert (shown.returncode, shown.stdout.split()[:2]) == (0, ["verdict", "off"])
    assert "Attestation is off" in wisp.cli("status").stderr
