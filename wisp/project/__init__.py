"""A Project: its folder, its instructions and its skills."""
