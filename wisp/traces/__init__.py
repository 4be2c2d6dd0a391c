"""Traces, for an OpenTelemetry collector. They hold no conversation."""
