"""Text and JSON from outside: decoding, checking and making them safe."""
