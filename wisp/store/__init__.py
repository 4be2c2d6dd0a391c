"""Everything that Wisp keeps in its home."""
