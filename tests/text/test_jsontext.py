import json
import random
import re

import pytest

from wisp.text import jsontext

PIECES = ["a", '"', "\\", "\\ud83d", "[", "{", "\n", "\0", "\u00e9", "\U0001f600", "\ud83d", "\ude00"]


def any_value(chance, depth=4):
    def text():
        return "".join(chance.choices(PIECES, k=chance.randrange(5)))

    match chance.randrange(5 if depth else 3):
        case 0:
            return chance.choice([None, True, False, 0, -7, 2**70, 0.1, -1e300])
        case 1 | 2:
            return text()
        case 3:
            return [any_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return {text(): any_value(chance, depth - 1) for _ in range(chance.randrange(4))}


def without_surrogates(value):
    if isinstance(value, str):
        return re.sub("[\ud800-\udfff]", "\ufffd", value.replace("\ud83d\ude00", "\U0001f600"))
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    return [without_surrogates(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(5))
def test_any_value_comes_back_the_same_but_for_lone_surrogates(seed):
    chance = random.Random(seed)
    for _ in range(300):
        value = any_value(chance)
        read = jsontext.loads(json.dumps(value).encode())
        assert read == without_surrogates(value) == jsontext.fix_json_surrogates(value)
        assert jsontext.loads(jsontext.dumps(value)) == read
        assert jsontext.loads(jsontext.dumps(read).encode()) == read


@pytest.mark.parametrize("seed", range(5))
def test_damaged_json_gives_a_storable_value_or_an_error_that_quotes_nothing(seed):
    chance = random.Random(seed)
    for _ in range(500):
        data = bytearray(json.dumps(["zanzibar", any_value(chance)]).encode())
        at = chance.randrange(len(data))
        data[at : at + chance.randrange(3)] = chance.choice(
            [b"", b"\\", b'"', b"\xed\xa0\xbd", b"e999", b"NaN"]
        )
        try:
            value = jsontext.loads(bytes(data))
        except ValueError as error:
            assert "zanzibar" not in str(error)
        else:
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_64_levels_are_read_and_more_are_refused(opening, closing):
    assert jsontext.loads(opening * 64 + '"[{[{"' + closing * 64)
    for depth in (65, 500, 1_000_000):
        with pytest.raises(ValueError, match="deeper than 64"):
            jsontext.loads(opening * depth + "0" + closing * depth)


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "1e999", "9" * 5000], ids=lambda text: text[:9])
def test_a_number_that_other_programs_could_not_read_is_refused(text):
    with pytest.raises(ValueError, match=r"^a number is"):
        jsontext.loads(text)


def test_a_byte_order_mark_is_skipped_and_another_encoding_is_named():
    assert jsontext.loads(b"\xef\xbb\xbf{}") == {}
    with pytest.raises(ValueError, match="not UTF-8"):
        jsontext.loads("{}".encode("utf-16"))


def test_kept_surrogates_can_be_joined_later():
    halves = [jsontext.loads(text, keep_surrogates=True) for text in (rb'"\ud83d"', rb'"\ude00"')]
    assert jsontext.fix_surrogates("".join(halves)) == "\U0001f600"


@pytest.mark.parametrize(
    "text", ["{} {}", "{", "[NaN]", "[" * 65 + "]" * 65, "[" + "0," * 200_001 + "0]"], ids=len
)
def test_an_event_is_refused_as_any_other_json_is(text):
    with pytest.raises(ValueError):
        jsontext.loads_event(text)
