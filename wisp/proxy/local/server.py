"""The child that holds the model: llama.cpp's server, through xllamacpp."""

import os
import threading

from wisp.failures import WispError
from wisp.proxy.local import child
from wisp.system import limits
from wisp.text.jsontext import Json

PROMPT_CACHE_MIB = 1024


def serve(arguments: Json, report: child.Reporter) -> None:
    limits.disable_core_dumps()  # a core file would hold conversations
    os.environ["GGML_NO_BACKTRACE"] = "1"  # else a crash starts a debugger
    with open(arguments["path"], "rb") as file:
        if file.read(4) != b"GGUF":
            raise WispError("it is not a GGUF file")

    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path = arguments["path"]
    params.model_alias = {arguments["id"]}
    params.hostnames, params.port = ["127.0.0.1"], 0
    params.api_keys = [arguments["key"]]
    params.cors_origins = ""
    params.ui = params.endpoint_slots = False
    params.chat_template = arguments["template"]
    params.n_ctx = arguments["context"]
    params.n_predict = arguments["answer_tokens"]
    params.cache_ram_mib = PROMPT_CACHE_MIB
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = arguments["threads"]
    if arguments["temperature"] is not None:
        params.sampling.temp = arguments["temperature"]
    try:
        server = xllamacpp.Server(params)  # returns once the model is loaded
    except RuntimeError:
        raise WispError(
            "it is damaged, of a kind this llama.cpp does not know, "
            "or too large for the memory at this contextWindowTokens"
        ) from None
    report({"address": server.listening_address})
    threading.Event().wait()


if __name__ == "__main__":
    child.run(serve)
