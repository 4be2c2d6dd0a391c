"""Copying a home into one archive."""
