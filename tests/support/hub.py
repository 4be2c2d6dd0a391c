"""A Hugging Face hub on loopback, and a miniature model with random weights to put on it."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# ChatML with tools. llama.cpp works out from the template how to parse a call.
TOOLS_TEMPLATE = r"""
{%- set has_system = messages and messages[0].role == 'system' -%}
{{- '<|im_start|>system\n' + (messages[0].content if has_system else 'You are a helpful assistant.') -}}
{%- if tools -%}
{{- '\n\nYou can call these tools:\n<tools>' -}}
{%- for t in tools -%}{{- '\n' -}}{{- t | tojson -}}{%- endfor -%}
{{- '\n</tools>\nTo call one, write:\n' -}}
{{- '<tool_call>\n{"name": <tool name>, "arguments": <JSON object>}\n</tool_call>' -}}
{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- for m in messages -%}
{%- if m.role == 'tool' -%}
{{- '<|im_start|>user\nResult: ' + m.content + '<|im_end|>\n' -}}
{%- elif not (loop.first and has_system) -%}
{{- '<|im_start|>' + m.role + '\n' + (m.content or '') -}}
{%- for c in m.tool_calls or [] -%}
{%- if m.content or not loop.first -%}{{- '\n' -}}{%- endif -%}
{{- '<tool_call>\n{"name": "' + c.function.name + '", "arguments": ' -}}
{{- c.function.arguments | tojson -}}{{- '}\n</tool_call>' -}}
{%- endfor -%}
{{- '<|im_end|>\n' -}}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""


def miniature(template=CHAT_TEMPLATE):
    """The files of a one-layer model in SmolLM2's layout. It says nothing that makes sense."""
    import numpy as np

    # Byte-level BPE spells the 188 printable bytes as themselves, and the other 68 from U+0100 on.
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    special = ["<|im_start|>", "<|im_end|>"]
    tokens = [*special, *letters, "ab"]
    shapes = {"model.embed_tokens": (len(tokens), 64), "model.norm": (64,)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"model.layers.0.{name}"] = (64,)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        shapes[f"model.layers.0.{name}_proj"] = (64, 64)
    random, index, numbers = np.random.default_rng(1), {}, b""
    for name, shape in shapes.items():
        data = (random.normal(0, 0.1, shape).astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        span = [len(numbers), len(numbers) + len(data)]
        index[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
        numbers += data
    head = json.dumps(index).encode()
    documents = {
        "config.json": {
            **dict.fromkeys(["hidden_size", "intermediate_size"], 64),
            **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
            "num_hidden_layers": 1,
            "max_position_embeddings": 4096,
            "rope_theta": 10000.0,
            "rms_norm_eps": 1e-5,
            "bos_token_id": 0,
            "eos_token_id": 1,
        },
        "tokenizer.json": {
            "model": {"vocab": {token: id for id, token in enumerate(tokens)}, "merges": ["a b"]},
            "added_tokens": [{"content": token, "special": True} for token in special],
        },
        "tokenizer_config.json": {"chat_template": template},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {"model.safetensors": len(head).to_bytes(8, "little") + head + numbers}


def children(pid, module):
    """The /proc folders of the processes that `pid` started, each through a keeper, to run `module`."""

    def parent(of):
        return int(Path(f"/proc/{of}/stat").read_bytes().rpartition(b")")[2].split()[1])

    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if parent(parent(folder.name)) == pid and module.encode() in (folder / "cmdline").read_bytes():
                found.append(folder)
    return found


class Hub:
    def __init__(self):
        self.repos = {}  # name -> {file name -> bytes}
        self.downloads = []
        self.halfway = threading.Event()
        self.flowing = threading.Event()  # while it is clear, a download stops halfway
        self.flowing.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        for repo, files in hub.repos.items():
            if path == f"/api/models/{repo}/tree/main":
                tree = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in files]
                return self.wfile.write(self._head(200, json.dumps(tree).encode()))
            if (name := path.removeprefix(f"/{repo}/resolve/main/")) in files:
                return self._send_file(hub, name, files[name])
        return self._head(404, b"")

    do_HEAD = do_GET

    def _send_file(self, hub, name, body):
        self._head(200, body)
        if self.command == "GET":
            hub.downloads.append(name)
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                hub.halfway.set()
                hub.flowing.wait()
                self.wfile.write(body[len(body) // 2 :])

    def _head(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "1" * 40)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
