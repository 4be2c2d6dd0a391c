"""`python -m wisp`."""

import os
import sys

# `-m` puts the current folder first on the path, and an agent may have written a json.py there.
if not sys.flags.safe_path and os.path.exists(sys.path[0]) and os.path.samefile(sys.path[0], os.curdir):
    del sys.path[0]

from wisp.system import install

install.leave_checkout()

from wisp.cli import main  # noqa: E402

raise SystemExit(main())
