import random

import pytest

from wisp.proxy.attestation.gate import Gate, Proof, Rejection, Scope, TransportFailure
from wisp.records import Verdict

KEYS = A, B, C = b"a", b"b", b"c"


def prove(gate, key, *, is_round=True, scope=Scope.MODEL):
    return gate.after(Proof(key, scope), is_round=is_round)


def fail(gate, key=A, *, is_round=True):
    return gate.after(TransportFailure(key, "outage"), is_round=is_round)


def admitted(gate):
    return {key for key in KEYS if gate.admits(key)}


def test_a_new_gate_is_shut():
    gate = Gate.at_boot(3, None)
    assert (gate.verdict, admitted(gate)) == (Verdict.PENDING, set())


def test_a_failure_with_no_good_verdict_behind_it_is_unreachable():
    assert fail(Gate(3)).verdict is Verdict.UNREACHABLE


@pytest.mark.parametrize("grace", [0, 1, 3])
def test_grace_lasts_for_that_many_rounds_and_retries_use_none(grace):
    gate = prove(Gate(grace), A)
    for used in range(1, grace + 1):
        gate = fail(fail(fail(gate), is_round=False), is_round=False)
        assert (gate.verdict, gate.failures, admitted(gate)) == (Verdict.GRACED, used, {A})
    gate = fail(gate)
    assert (gate.verdict, admitted(gate)) == (Verdict.UNREACHABLE, set())
    assert fail(gate, is_round=False).verdict is Verdict.UNREACHABLE


def test_with_no_grace_even_a_retry_is_not_graced():
    assert fail(prove(Gate(0), A), is_round=False).verdict is Verdict.UNREACHABLE


def test_a_proof_restores_all_the_grace():
    gate = prove(fail(prove(Gate(1), A)), A, is_round=False)
    assert fail(gate).verdict is Verdict.GRACED


def test_grace_covers_only_a_proved_key():
    gate = fail(prove(Gate(3), A), B)
    assert (gate.verdict, admitted(gate)) == (Verdict.UNREACHABLE, set())
    assert admitted(fail(gate, A)) == {A}


def test_silence_shuts_the_gate_and_uses_no_grace():
    gate = prove(Gate(1), A).after_silence("down").after_silence("down")
    assert (gate.verdict, gate.failures, admitted(gate)) == (Verdict.PENDING, 0, set())
    assert fail(gate).verdict is Verdict.GRACED


def test_backends_add_up_until_the_next_round():
    gate = prove(prove(Gate(3), A), B, is_round=False)
    assert admitted(gate) == {A, B}
    assert admitted(prove(gate, B)) == {B}


def test_a_gateway_key_never_passes_for_a_model_hosts():
    gate = prove(prove(Gate(3), A, scope=Scope.GATEWAY), B, is_round=False)
    assert (gate.scope, admitted(gate)) == (Scope.MODEL, {B})


def mishap(rng, gate):
    """Anything but a Proof or a Rejection."""
    return rng.choice(
        [
            fail(gate, rng.choice(KEYS)),
            fail(gate, rng.choice(KEYS), is_round=False),
            gate.after_silence("down"),
            Gate.at_boot(rng.randrange(5), gate.rejection),
        ]
    )


def test_no_sequence_of_failures_and_restarts_opens_the_gate_after_a_rejection():
    for seed in range(500):
        rng = random.Random(seed)
        gate = Gate(rng.randrange(5))
        for _ in range(rng.randrange(10)):
            gate = rng.choice([mishap(rng, gate), prove(gate, rng.choice(KEYS), is_round=rng.random() < 0.5)])
        gate = gate.after(Rejection("forged"), is_round=rng.random() < 0.5)
        for _ in range(30):
            assert (gate.verdict, gate.reason, admitted(gate)) == (Verdict.REJECTED, "forged", set()), seed
            gate = mishap(rng, gate)
        assert admitted(prove(gate, C, is_round=False)) == {C}, seed


def test_an_admitted_key_was_proved_since_the_last_rejection_and_within_the_grace():
    for seed in range(500):
        rng = random.Random(seed)
        gate, rounds_since_proof = Gate(rng.randrange(4)), {}
        for _ in range(60):
            key, is_round, roll = rng.choice(KEYS), rng.random() < 0.4, rng.random()
            if roll < 0.1:
                gate = gate.after_silence("down")
                continue
            rounds_since_proof = {held: age + is_round for held, age in rounds_since_proof.items()}
            if roll < 0.15:
                gate, rounds_since_proof = gate.after(Rejection("forged"), is_round=is_round), {}
            elif roll < 0.5:
                gate, rounds_since_proof[key] = prove(gate, key, is_round=is_round), 0
            else:
                gate = fail(gate, key, is_round=is_round)
            limit = 0 if gate.verdict is Verdict.VERIFIED else gate.grace
            assert admitted(gate) <= {held for held, age in rounds_since_proof.items() if age <= limit}, seed
