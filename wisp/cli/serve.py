"""`wisp serve`."""

from argparse import ArgumentParser, Namespace

from wisp.cli.output import FAILED
from wisp.failures import WispError


def define_serve(parser: ArgumentParser) -> None:
    parser.epilog = "SIGTERM or Ctrl-C starts the drain, and a second one ends it."
    parser.add_argument("--host", help="a loopback address (default 127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 takes a free one (default 3008)")
    parser.add_argument("--proxy", metavar="URL", help="in place of the config's proxyUrl")
    parser.add_argument("--model", help="in place of the config's model")
    add_local_option(parser)
    parser.add_argument(
        "--log-file", metavar="FILE", help="log there, within a bounded size, and not to stderr"
    )
    parser.add_argument(
        "--sidecar",
        action="store_true",
        help="take a free port, print it as JSON, and stop when stdin closes",
    )
    parser.set_defaults(act=_serve)


def add_local_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--local",
        nargs="?",
        const="Qwen/Qwen3-4B-GGUF:Q4_K_M",
        metavar="MODEL",
        help="run a model in Wisp: a GGUF file, a Hugging Face repo:quant, or tiny (default %(const)s)",
    )


def _serve(args: Namespace) -> int:
    import anyio

    from wisp import config, home, log, runtime

    port = 0 if args.sidecar and args.port is None else args.port
    flags = {
        "host": args.host,
        "port": port,
        "proxyUrl": args.proxy,
        "model": args.model,
        "localModel": args.local,
    }
    settings, kind = config.load(args.home, args.config, flags), "desktop" if args.sidecar else "serve"
    with home.hold(settings.wisp_home, kind):
        log.setup(settings.log_level, settings.log_format, args.log_file)
        try:
            anyio.run(runtime.serve, settings, kind)
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            if isinstance(cause, WispError):
                raise cause from None
            log.error("runtime.crashed", cause)  # a traceback could quote a conversation
            return FAILED
    return 0
