"""The attestor's own task: its backoff, and what a fault in it leaves behind."""

from contextlib import asynccontextmanager

import anyio
import pytest

from wisp import config, home
from wisp.failures import Reason, RunFailure
from wisp.http.client import Client
from wisp.proxy.attestation import attestor as attestor_module
from wisp.proxy.attestation.attestor import Attestor
from wisp.proxy.attestation.gate import Proof, QuoteScope, Rejection
from wisp.proxy.attestation.ledger import Ledger
from wisp.proxy.attestation.verifier import Verifier
from wisp.records.states import Verdict

pytestmark = pytest.mark.anyio

PROOF = Proof(b"key", QuoteScope.MODEL)


@pytest.fixture
def attest(tmp_path, monkeypatch):
    """Runs an attestor whose verifier gives these results in turn, and then the last one for ever."""

    @asynccontextmanager
    async def attest(*results):
        remaining = list(results)

        async def verify(*_):
            result = remaining.pop(0) if len(remaining) > 1 else remaining[0]
            if isinstance(result, Exception):
                raise result
            return result

        monkeypatch.setattr(Verifier, "verify", verify)
        settings = config.build(
            {"agentToken": "t" * 32, "proxyUrl": "https://127.0.0.1:1"},
            home.Location(str(tmp_path), "unused"),
        )
        attestor = Attestor(settings, Client(), Ledger(str(tmp_path)), None)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(attestor.run)
            with anyio.fail_after(20):
                yield attestor
            tasks.cancel_scope.cancel()

    return attest


def crash(*_):
    raise RuntimeError


async def test_a_crash_in_an_attestation_shuts_the_gate_until_the_next_one(attest, caplog):
    async with attest(PROOF, RuntimeError(), PROOF) as attestor:
        for is_open in (True, False, True):
            await attestor.refresh()
            assert attestor.gate.open is is_open
    assert "task.crashed" in caplog.messages


async def test_a_crash_in_saving_a_rejection_does_not_lose_it(attest, monkeypatch):
    async with attest(PROOF, Rejection("forged")) as attestor:
        await attestor.refresh()
        monkeypatch.setattr(Ledger, "save", crash)
        await attestor.refresh()
        assert (attestor.gate.verdict, attestor.gate.keys) == (Verdict.REJECTED, frozenset())


async def test_the_attestor_goes_on_after_a_crash_in_its_callback(attest, caplog):
    async with attest(PROOF, Rejection("forged")) as attestor:
        attestor.on_attested = crash
        await attestor.refresh()
        await attestor.refresh()
        assert attestor.gate.verdict is Verdict.REJECTED
    assert "task.crashed" in caplog.messages


async def test_the_backoff_grows_until_a_proof_resets_it(attest, monkeypatch):
    counts = []
    monkeypatch.setattr(attestor_module, "backoff", lambda failures: counts.append(failures) or 60)
    async with attest(Rejection("forged"), Rejection("forged"), PROOF, Rejection("forged")) as attestor:
        for _ in range(4):
            await attestor.refresh()
    assert counts == [1, 2, 1]


async def test_the_failure_that_is_reported_has_no_traceback_to_hold_a_token(attest):
    reported = []
    async with attest(RunFailure(Reason.NETWORK, "down")) as attestor:
        attestor.on_attested = reported.append
        await attestor.refresh()
    assert (reported[0].detail, reported[0].__traceback__, reported[0].__context__) == ("down", None, None)
