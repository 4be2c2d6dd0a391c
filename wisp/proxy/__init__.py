"""The model: one channel to an OpenAI-compatible proxy."""
