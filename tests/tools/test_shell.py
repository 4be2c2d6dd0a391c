"""The shell's output buffer. Commands are run in tests/real/."""

import random
import re

import pytest

from wisp.tools import shell


@pytest.mark.parametrize("seed", range(20))
def test_output_is_whole_or_counts_exactly_what_it_cut_however_it_is_split(seed):
    chance = random.Random(seed)
    limit, text = chance.randint(110, 400), "".join(chance.choices("aé😀\n", k=chance.randrange(1500)))
    output, data = shell._Output(limit), text.encode()
    while data:
        size = chance.randint(1, 90)
        output.add(data[:size])
        data = data[size:]
    if len(text) <= limit:
        assert output.text() == text
    else:
        head, cut, tail = re.split(r"\n\[\.\.\. (\d+) characters cut \.\.\.\]\n", output.text())
        assert text.startswith(head) and text.endswith(tail)
        assert len(head) + int(cut) + len(tail) == len(text)
