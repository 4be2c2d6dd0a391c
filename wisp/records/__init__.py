"""The plain types that the rest of Wisp passes around."""
