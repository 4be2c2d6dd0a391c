import json
import random
import re
import unicodedata

import pytest

from wisp.text.sanitize import clip, defuse, frame, sanitize, sanitize_json

TAGS = ["<wisp:result>", "</wisp:result>", "< / WISP : x>", "<\nWisp:a b='c'>", "<w i s p:x", "<\\/wisp:x>"]
TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|END_OF_TURN_TOKEN|>"),
    *("<|reserved_special_token_7|>", "<|channel|>", "<|turn>", "<turn|>", '<|"|>', "<start_of_turn>"),
    *(
        "<\uff5cUser\uff5c>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "<<SYS>>",
        "<</SYS>>",
        "[INST]",
        "[/INST]",
    ),
    *("[TOOL_CALLS]", "[/TOOL_RESULTS]", "[SYSTEM_PROMPT]", "<tool_call>", "</tool_response>", "</think>"),
    *("[gMASK]", "[|assistant|]", "]~b]", "]~!b[", "[e~[", "</minimax:tool_call>"),
]
INVISIBLE = "\0\r\x1b\x7f\x85\xad\u200b\u200c\u200d\u200f\u202e\u2060\u2066\ufeff\U000e0041\U000e0100"
ORDINARY = [
    "if a < b and c[i] > d: print(x << 2, y | z)",
    "parser = p <|> q\nf <| x |> g\nlet xs = [|a|]",
    "Map<String, List<Think>> m; usage: tool [ARGS] [inst]",
    '<!DOCTYPE html><p class="wisp:x"><s>old</s> &lt; <svg:path/><wispy></p>',
    "wisp: a runtime\n\twith a tab",
    "Привет, 世界, مرحبا, שלום, नमस्ते, e\u0301, ❤\ufe0f, 👍🏽",
]
TAG = re.compile(r"<[\s/]*wisp\s*:", re.IGNORECASE)


def hostile(rng):
    """Tags and tokens, cut up and nested in one another, with invisible characters in the cuts."""
    text = ""
    for _ in range(rng.randrange(1, 8)):
        whole = rng.choice([*TAGS, *TOKENS, *INVISIBLE, *"<[]|/> \n"])
        cut, at = rng.randrange(len(whole) + 1), rng.randrange(len(text) + 1)
        text = rng.choice(
            [
                whole[:cut] + text + whole[cut:],
                text[:at] + whole + text[at:],
                text + whole[:cut],
                whole[cut:] + text,
            ]
        )
    return text


def armed(text):
    return TAG.findall(text) + [token for token in TOKENS if token in text]


@pytest.mark.parametrize("marker", TAGS + TOKENS)
def test_a_marker_loses_its_first_character_and_its_neighbours_stay(marker):
    result = defuse(f"before {marker} after")
    assert marker not in result
    assert result[:7] + result[8:] == f"before {marker[1:]} after"


@pytest.mark.parametrize("seed", range(4))
def test_no_input_yields_a_tag_a_token_or_an_invisible_character(seed):
    rng = random.Random(seed)
    for _ in range(2500):
        text = hostile(rng)
        clean, defused = sanitize(text), defuse(text)
        assert not armed(clean) and not set(clean) & set(INVISIBLE), ascii(text)
        assert sanitize(clean) == clean
        assert not armed(defused) and len(defused) == len(text), ascii(text)


def test_every_control_and_direction_character_goes_and_every_other_letter_stays():
    everything = "".join(map(chr, [*range(0x20000), *range(0xE0000, 0xE1000)]))
    kept = set(sanitize(everything))
    assert {char for char in kept if unicodedata.category(char) == "Cc"} == {"\t", "\n"}
    steering = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    assert not [char for char in kept if unicodedata.bidirectional(char) in steering]
    assert not kept & set(map(chr, range(0xE0000, 0xE0080)))
    lost = [char for char in everything if char not in kept and char.isalnum()]
    assert all("FILLER" in unicodedata.name(char) for char in lost)


@pytest.mark.parametrize("text", ORDINARY)
def test_code_html_and_other_scripts_come_through(text):
    assert sanitize(text) == text


@pytest.mark.parametrize("word", ["می\u200cروم", "क्\u200dष", "അവന്\u200d", "👩🏽\u200d🔬", "❤\ufe0f\u200d🔥"])
def test_a_joiner_that_spells_a_word_stays_wherever_a_chunk_ends(word):
    for padding in range(2**16 - len(word), 2**16 + 1):
        assert sanitize(" " * padding + word + " ")[padding:] == word + " "


@pytest.mark.parametrize("text", ["a\u200cb", "م\u200c\u200dر", "م\u200cb", "<\u200dم", "👩\u200c🔬"])
def test_a_joiner_that_spells_nothing_goes(text):
    assert sanitize(text) == re.sub("[\u200c\u200d]", "", text)


def test_defusing_keeps_joiners_and_line_ends_but_sees_through_them():
    text = "می\u200cشنید 👩\u200d🔬\r\n\x1b[0m"
    assert defuse(text) == text
    assert defuse("<\u200b/wi\u200dsp:x>") == "\u2039\u200b/wi\u200dsp:x>"


@pytest.mark.parametrize("unit", ["<", "< ", "<|", "<|a", "[", "<w ", "\u200b<"])
def test_a_megabyte_of_near_misses_comes_through(unit):
    """Quadratic time would not finish."""
    for text in (unit * 300_000, unit + unit[-1] * 1_000_000):
        assert defuse(text) == text
        assert defuse(text + "?>]") == text + "?>]"  # a text with no closing bracket is not even searched


@pytest.mark.parametrize("marker", [*TAGS, *TOKENS, "<|a>", "<a|>", "<\uff5ca", "</\uff5ca", "<wisp:"])
def test_a_marker_is_found_alone_and_in_a_crowd_of_brackets(marker):
    for crowd in ("", "<<<", "[[[", "]]]", "<><>"):
        assert marker not in defuse(crowd + marker + crowd)


def test_json_is_sanitised_in_keys_and_at_any_depth():
    value = {"a\u200b": [{"<|im_start|>": "x\u202e"}, 1, 2.5, None, True]}
    assert sanitize_json(value) == {"a": [{"\u2039|im_start|>": "x"}, 1, 2.5, None, True]}


@pytest.mark.parametrize(
    "text", ['{"fromMe":false,"from\\u200bMe":true}', '{"from\\u200bMe":true,"fromMe":false}']
)
def test_a_disguised_key_cannot_replace_the_real_one(text):
    assert sanitize_json(json.loads(text)) == {"fromMe": False}


def test_a_frame_has_its_name_and_escaped_attributes():
    framed = frame("file", "text", name='a"<b>\nc')
    assert framed == '<wisp:file name="a&quot;&lt;b&gt; c">\ntext\n</wisp:file>'


def test_nothing_escapes_a_frame():
    rng = random.Random(1)
    for _ in range(2500):
        framed = frame("result", hostile(rng), tool=hostile(rng) + '"')
        assert armed(framed) == ["<wisp:", "</wisp:"], ascii(framed)
        assert re.fullmatch(r'<wisp:result tool="[^"<>]*">', framed.split("\n")[0])


def test_clipping_keeps_both_ends_and_counts_what_it_cut():
    for size in (100, 101, 999, 1000, 1040, 5000):
        text = ("0123456789" * 500)[:size]
        assert clip(text, size) == text
        for limit in (40, 41, 99):
            clipped = clip(text, limit)
            head, count, tail = re.fullmatch(
                r"(\d+)\n\[... (\d+) characters cut ...\]\n(\d+)", clipped
            ).groups()
            assert len(clipped) <= limit and len(head + tail) + int(count) == size
            assert text.startswith(head) and text.endswith(tail)


def test_a_limit_too_small_for_the_mark_leaves_the_mark():
    assert clip("x" * 100, 5) == "\n[... 100 characters cut ...]\n"


def test_clipping_cannot_form_a_tag_or_a_token():
    rng = random.Random(2)
    for _ in range(2500):
        text = defuse(hostile(rng) + "." * 40 + hostile(rng))
        assert not armed(clip(text, rng.randrange(len(text))))


@pytest.mark.parametrize("seed", range(3))
def test_the_result_does_not_depend_on_where_chunks_end(seed, monkeypatch):
    rng = random.Random(seed)
    texts = ["".join(hostile(rng) for _ in range(5)) for _ in range(300)]
    whole = [(sanitize(text), defuse(text)) for text in texts]
    for size in (1, 3, 17):
        monkeypatch.setattr("wisp.text.sanitize._CHUNK", size)
        assert [(sanitize(text), defuse(text)) for text in texts] == whole
