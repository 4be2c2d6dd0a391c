"""`wisp serve`."""

import gc
import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial

from wisp.cli.exits import FAILED
from wisp.cli.options import add_local
from wisp.failures import WispError, first_cause
from wisp.system import disk, install, lock, shutdown


def define_serve(parser: ArgumentParser) -> None:
    parser.epilog = "SIGTERM or Ctrl-C starts the drain, and a second one ends it. SIGHUP only starts it."
    parser.add_argument("--host", help="a loopback address (default 127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 takes a free one (default 3008)")
    parser.add_argument("--proxy", metavar="URL", help="in place of the config's proxyUrl")
    parser.add_argument("--model", help="in place of the config's model")
    add_local(parser)
    parser.add_argument(
        "--log-file", metavar="FILE", help="log there, within a bounded size, and not to stderr"
    )
    parser.add_argument(
        "--sidecar",
        action="store_true",
        help="take a free port, print it as JSON, and stop when stdin closes",
    )
    parser.add_argument("--standalone", action="store_true", help="as --sidecar, for `wisp run --standalone`")
    parser.add_argument("--check", action="store_true", help="start, but exit at once instead of serving")
    parser.add_argument(
        "--accept-loss", action="store_true", help="start although the database has lost commits"
    )
    parser.set_defaults(handler=_serve)


def _serve(args: Namespace) -> int:
    shutdown.exit_on_stop_signals()  # until the Runtime serves, there is nothing to drain
    install.leave_checkout()

    # What the imports create is never freed, so the garbage collector is kept from ever scanning it.
    gc.disable()
    import anyio

    from wisp import config, log, runtime
    from wisp.store import health
    from wisp.system.process import LOOP_OPTIONS

    gc.freeze()
    gc.set_threshold(2000)  # as Python 3.13 does: a Run alone would pass the older default
    gc.enable()
    log.make_stderr_nonblocking()

    kind = "standalone" if args.standalone else "desktop" if args.sidecar else "serve"
    port = 0 if kind != "serve" and args.port is None else args.port
    flags = {
        "host": args.host,
        "port": port,
        "proxyUrl": args.proxy,
        "model": args.model,
        "localModel": args.local,
    }
    settings = config.load(args.home, args.config, flags)
    with health.explaining(settings.wisp_home), lock.hold(settings.wisp_home, kind):
        if os.path.dirname(os.path.realpath(settings.file)) == os.path.realpath(settings.wisp_home):
            with suppress(OSError):  # it holds the token, and an editor may have saved it readable by all
                disk.make_private(settings.file)
        log.setup(settings.log_level, settings.log_format, args.log_file)
        serve = partial(runtime.serve, settings, flags, kind, args.accept_loss, args.check)
        try:
            with health.explaining(settings.wisp_home):
                anyio.run(serve, backend_options=LOOP_OPTIONS)
        except Exception as error:
            if isinstance(cause := first_cause(error), WispError):
                raise cause from None
            log.error("runtime.crashed", cause)  # a traceback could quote a conversation
            return FAILED
    return 0
