"""The main function of the embedded model's two child processes, server.py and weights.py.

A child reads its arguments as one JSON line on stdin, and reports to `LocalModel` in JSON lines on stdout.
"""

import json
import os
import sys
from collections.abc import Callable

from wisp.failures import WispError
from wisp.text.jsontext import Json

Reporter = Callable[[Json], None]


def run(job: Callable[[Json, Reporter], None]) -> None:
    # Libraries print to stdout, from C too, so that goes to stderr and the reports use a private copy.
    with open(os.dup(1), "w", buffering=1) as reports:
        os.dup2(2, 1)

        def report(fields: Json) -> None:
            reports.write(json.dumps(fields) + "\n")

        try:
            job(json.loads(sys.stdin.readline()), report)
        except WispError as error:
            report({"error": str(error)})
        except ImportError as error:
            hint = "; install the system's libgomp (libgomp1 on Debian)" if "libgomp" in str(error) else ""
            cause = str(error).partition("\n")[0][:300]
            report({"error": f"the extra `local` is broken: {cause}{hint}"})
        except Exception as error:
            report({"error": getattr(error, "strerror", None) or f"an unexpected {type(error).__name__}"})
