import random

import pytest

from wisp.proxy.attestation.gate import Gate, Proof, QuoteScope, Rejection, TransportFailure
from wisp.records.states import Verdict

KEYS = A, B, C = b"a", b"b", b"c"


def prove(gate, key, *, scheduled=True, scope=QuoteScope.MODEL):
    return gate.after(Proof(key, scope), scheduled=scheduled)


def fail(gate, key=A, *, scheduled=True):
    return gate.after(TransportFailure(key, "outage"), scheduled=scheduled)


def admitted(gate):
    return {key for key in KEYS if gate.admits(key)}


def test_a_new_gate_is_shut():
    gate = Gate.at_boot(3, None)
    assert (gate.verdict, admitted(gate)) == (Verdict.PENDING, set())


def test_a_failure_with_no_good_verdict_behind_it_is_unreachable():
    assert fail(Gate(3)).verdict is Verdict.UNREACHABLE


@pytest.mark.parametrize("grace", [0, 1, 3])
def test_grace_lasts_for_that_many_scheduled_attestations_and_retries_use_none(grace):
    gate = prove(Gate(grace), A)
    for used in range(1, grace + 1):
        gate = fail(fail(fail(gate), scheduled=False), scheduled=False)
        assert (gate.verdict, gate.failures, admitted(gate)) == (Verdict.GRACED, used, {A})
    gate = fail(gate)
    assert (gate.verdict, admitted(gate)) == (Verdict.UNREACHABLE, set())
    assert fail(gate, scheduled=False).verdict is Verdict.UNREACHABLE


def test_with_no_grace_even_a_retry_is_not_graced():
    assert fail(prove(Gate(0), A), scheduled=False).verdict is Verdict.UNREACHABLE


def test_a_proof_restores_all_the_grace():
    gate = prove(fail(prove(Gate(1), A)), A, scheduled=False)
    assert fail(gate).verdict is Verdict.GRACED


def test_grace_covers_only_a_proved_key():
    gate = fail(prove(Gate(3), A), B)
    assert (gate.verdict, admitted(gate)) == (Verdict.UNREACHABLE, set())
    assert admitted(fail(gate, A)) == {A}


def test_no_answer_shuts_the_gate_and_uses_no_grace():
    gate = prove(Gate(1), A).suspended("down").suspended("down")
    assert (gate.verdict, gate.failures, admitted(gate)) == (Verdict.PENDING, 0, set())
    assert fail(gate).verdict is Verdict.GRACED


def test_backends_add_up_until_the_next_scheduled_attestation():
    gate = prove(prove(Gate(3), A), B, scheduled=False)
    assert admitted(gate) == {A, B}
    assert admitted(prove(gate, B)) == {B}


def test_a_gateway_key_never_passes_for_a_model_hosts():
    gate = prove(prove(Gate(3), A, scope=QuoteScope.GATEWAY), B, scheduled=False)
    assert (gate.scope, admitted(gate)) == (QuoteScope.MODEL, {B})


def random_fault(rng, gate):
    """Anything but a Proof or a Rejection."""
    return rng.choice(
        [
            fail(gate, rng.choice(KEYS)),
            fail(gate, rng.choice(KEYS), scheduled=False),
            gate.suspended("down"),
            Gate.at_boot(rng.randrange(5), gate.rejection),
        ]
    )


def test_no_sequence_of_failures_and_restarts_opens_the_gate_after_a_rejection():
    for seed in range(500):
        rng = random.Random(seed)
        gate = Gate(rng.randrange(5))
        for _ in range(rng.randrange(10)):
            gate = rng.choice(
                [random_fault(rng, gate), prove(gate, rng.choice(KEYS), scheduled=rng.random() < 0.5)]
            )
        gate = gate.after(Rejection("forged"), scheduled=rng.random() < 0.5)
        for _ in range(30):
            assert (gate.verdict, gate.reason, admitted(gate)) == (Verdict.REJECTED, "forged", set()), seed
            gate = random_fault(rng, gate)
        assert admitted(prove(gate, C, scheduled=False)) == {C}, seed


def test_an_admitted_key_was_proved_since_the_last_rejection_and_within_the_grace():
    for seed in range(500):
        rng = random.Random(seed)
        gate, ages = Gate(rng.randrange(4)), {}
        for _ in range(60):
            key, scheduled, roll = rng.choice(KEYS), rng.random() < 0.4, rng.random()
            if roll < 0.1:
                gate = gate.suspended("down")
                continue
            ages = {held: age + scheduled for held, age in ages.items()}
            if roll < 0.15:
                gate, ages = gate.after(Rejection("forged"), scheduled=scheduled), {}
            elif roll < 0.5:
                gate, ages[key] = prove(gate, key, scheduled=scheduled), 0
            else:
                gate = fail(gate, key, scheduled=scheduled)
            limit = 0 if gate.verdict is Verdict.VERIFIED else gate.grace
            assert admitted(gate) <= {held for held, age in ages.items() if age <= limit}, seed
