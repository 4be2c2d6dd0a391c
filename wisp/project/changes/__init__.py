"""The one record of what turns did to files. Diffs, artifacts and undo all read it."""
