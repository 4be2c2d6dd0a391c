"""From an accepted message to its one outcome."""
