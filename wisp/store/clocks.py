"""How far retention believes the clock, kept from one start to the next."""

from typing import NamedTuple

from wisp.store.database import Change, Database


class Belief(NamedTuple):
    """Three times, which all move on while the Runtime runs."""

    trusted: int  # by which a record's age is judged
    highest: int  # that `trusted` has reached
    claimed: int  # what `trusted` will become, if the clock does not fall behind it
    claimed_for: int = 0  # milliseconds of running


def load(database: Database, name: str, now: int) -> Belief:
    """A home that has none yet starts from its latest Run."""
    sql = f"SELECT {', '.join(Belief._fields)} FROM retention_clocks WHERE name = ?"
    if row := database.row(sql, name):
        return Belief(*row)
    (last_used,) = database.row("SELECT updated_at FROM sessions ORDER BY recency DESC LIMIT 1") or (now,)
    return Belief(last_used, last_used, last_used)


def save(name: str, belief: Belief) -> Change:
    return "INSERT OR REPLACE INTO retention_clocks VALUES (?, ?, ?, ?, ?)", (name, *belief)
