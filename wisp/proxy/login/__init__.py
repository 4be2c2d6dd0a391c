"""The Account Login."""
