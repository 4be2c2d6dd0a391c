import sys

import pytest

from wisp.failures import ConfigError, WispError
from wisp.proxy.local import model as local
from wisp.proxy.local import sources
from wisp.proxy.local.weights import choose

FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "Small-BF16.gguf",
    "Small-F16.gguf",
    "Small-IQ4_K_M.gguf",
    "small.q4_k_m.gguf",
    "Small-UD-Q2_K.gguf",
    "Small-Q2_K.gguf",
    "Small-Q2_K_L.gguf",
    "Q8_0/Small-Q8_0-00002-of-00002.gguf",
    "Q8_0/Small-Q8_0-00001-of-00002.gguf",
]


def test_a_model_is_known_by_a_readable_name(tmp_path):
    (tmp_path / "My model é.GGUF").touch()
    assert sources.parse(str(tmp_path / "My model é.GGUF")).id == "My model é"
    assert sources.parse("tiny").id == "SmolLM2-135M-Instruct"
    assert sources.parse("Qwen/Qwen3-4B-GGUF:Q4_K_M").id == "Qwen3-4B-GGUF:Q4_K_M"


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3:4b", "Qwen/Qwen3", "a/b/c:Q4", "a/..:Q4", "a/b:../x", "a/b:"]
)
def test_a_name_of_no_known_form_is_told_the_forms(name):
    with pytest.raises(ConfigError, match="repo:quant"):
        sources.parse(name)


def test_a_path_that_is_no_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.gguf, which does not exist"):
        sources.parse(str(tmp_path / "gone.gguf"))
    with pytest.raises(ConfigError, match="is not a file"):
        sources.parse(str(tmp_path))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"wisp-runtime\[local\]"):
        local.fetch("tiny")


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("Q4_K_M", ["small.q4_k_m.gguf"]),
        ("f16", ["Small-F16.gguf"]),
        ("Q2_K", ["Small-Q2_K.gguf"]),
        ("UD-Q2_K", ["Small-UD-Q2_K.gguf"]),
        ("Q8_0", ["Q8_0/Small-Q8_0-00001-of-00002.gguf", "Q8_0/Small-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_quantisation_picks_its_own_files_and_no_look_alike(quant, chosen):
    assert choose(FILES, quant) == chosen


def test_a_model_that_is_offered_both_whole_and_in_parts_is_downloaded_once():
    halves = [f"m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    thirds = [f"m-Q4_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    assert choose([*halves, "m-Q4_0.gguf"], "Q4_0") == ["m-Q4_0.gguf"]
    assert choose([*thirds, *halves], "Q4_0") == halves


@pytest.mark.parametrize("quant", ["Q5_0", "K_M"])
def test_a_quantisation_that_is_not_there_lists_those_that_are(quant):
    with pytest.raises(WispError, match="has BF16, F16, IQ4_K_M, Q2_K, Q2_K_L, Q8_0, q4_k_m"):
        choose(FILES, quant)
    with pytest.raises(WispError, match="no GGUF file"):
        choose(["model.safetensors"], quant)
