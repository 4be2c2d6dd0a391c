"""Turns SmolLM2's published weights (Llama layout, bfloat16 safetensors) into an 8-bit GGUF file."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from wisp.failures import WispError
from wisp.text.jsontext import Json

_QUANT = gguf.GGMLQuantizationType.Q8_0


def convert(source: Path, target: Path, heartbeat: Callable[[], None]) -> None:
    try:
        config, tokenizer, tokenizer_config = (
            json.loads((source / f"{name}.json").read_bytes())
            for name in ("config", "tokenizer", "tokenizer_config")
        )
        writer = gguf.GGUFWriter(target, "llama")
        _add_shape(writer, config)
        _add_tokenizer(writer, config, tokenizer)
        writer.add_chat_template(tokenizer_config["chat_template"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for name, tensor in _tensors(source / "model.safetensors"):
            if (known_as := names.get_name(name, try_suffixes=(".weight",))) is None:
                raise LookupError(name)
            if tensor.ndim == 1:
                writer.add_tensor(known_as, tensor)
            else:
                packed = gguf.quantize(_interleave(name, tensor, config), _QUANT)
                writer.add_tensor(known_as, packed, raw_dtype=_QUANT)
            heartbeat()
    except (ValueError, LookupError, TypeError):
        raise WispError("its files are damaged, or not laid out as this release expects") from None
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: Json, tokenizer: Json) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """A safetensors file is the length of a JSON index, the index, and the numbers."""
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    index = json.loads(raw[8:start].tobytes())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            raise ValueError(name)
        first, last = entry["data_offsets"]
        # A bfloat16 is the upper half of a float32.
        bits = raw[start + first : start + last].view("<u2").astype(np.uint32) << 16
        yield name, np.asarray(bits).view(np.float32).reshape(entry["shape"])


def _interleave(name: str, tensor: NDArray[np.float32], config: Json) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring rows of a head, where the original rotates its two halves."""
    for projection, count in ((".q_proj.", "num_attention_heads"), (".k_proj.", "num_key_value_heads")):
        if projection in name:
            return tensor.reshape(config[count], 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    return tensor
