import pytest

from wisp.text.decoding import as_text, decode, encoding_of

TEXT = "Müller, 日本語, \U0001f600\r\n"
CODECS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("codec", CODECS)
def test_a_mark_decides_and_is_not_part_of_the_text(codec):
    assert as_text(f"\ufeff{TEXT}".encode(codec)) == TEXT


@pytest.mark.parametrize("data", [TEXT.encode(), *(f"\ufeff{TEXT}".encode(codec) for codec in CODECS)])
def test_the_encoding_gives_the_same_bytes_again(data):
    encoding = encoding_of(data)
    assert encoding.mark + decode(data).encode(encoding.codec) == data


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-32-be", "cp1252"])
def test_without_a_mark_nothing_is_guessed(codec):
    assert as_text("Müller".encode(codec)) is None


def test_a_nul_makes_bytes_binary():
    assert as_text(b"a\0b\0") is None
