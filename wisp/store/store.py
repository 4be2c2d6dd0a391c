"""Everything that Wisp keeps in its home."""

import os
import sqlite3

from wisp.failures import ConfigError
from wisp.store.audit.rows import Audit
from wisp.store.calls import CallTable
from wisp.store.changes import ChangeTable
from wisp.store.database import Database
from wisp.store.errors import Damage
from wisp.store.history import History
from wisp.store.inbox import InboxTable
from wisp.store.marks import MarkTable
from wisp.store.projects import ProjectTable
from wisp.store.rules import Rules
from wisp.store.runs import RunTable
from wisp.store.seen import SeenTable
from wisp.store.sessions import SessionTable
from wisp.store.tokens import Tokens
from wisp.store.webhooks import Webhooks

RESTORING = "restoring"  # a folder that is in the home until a restore has ended


class Store:
    def __init__(self, home_dir: str, accept_loss: bool = False) -> None:
        if os.path.exists(os.path.join(home_dir, RESTORING)):
            raise ConfigError(f"a restore into {home_dir} was interrupted: run `wisp restore` again")
        self.db = Database(home_dir, accept_loss)
        try:
            self._read_tables(home_dir)
        except (sqlite3.OperationalError, ValueError, LookupError, TypeError) as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR:
                raise  # the disk's fault, and not the contents'
            raise Damage("a table or a row is not as it was written") from None

    def _read_tables(self, home_dir: str) -> None:
        self.sessions = SessionTable(self.db)
        self.history = History(self.db)
        self.runs = RunTable(self.db)
        self.calls = CallTable(self.db)
        self.changes = ChangeTable(self.db)
        self.seen = SeenTable(self.db)
        self.marks = MarkTable(self.db)
        self.inbox = InboxTable(self.db)
        self.rules = Rules(self.db)
        self.tokens = Tokens(self.db)
        self.webhooks = Webhooks(self.db)
        self.project_settings = ProjectTable(self.db, "project_settings")
        self.baselines = ProjectTable(self.db, "baselines")
        self.audit = Audit(self.db, home_dir)
