"""`python -m wisp`."""

from wisp.cli import main

raise SystemExit(main())
