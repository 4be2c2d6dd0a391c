"""Spans as OTLP's `ExportTraceServiceRequest`, in protobuf, which every collector takes. No I/O.

Each number that comes first in a call here is a field's, from opentelemetry-proto's `trace.proto`.
"""

from collections.abc import Iterable

from wisp import __version__
from wisp.traces.spans import Attributes, Span

_VARINT, _FIXED64, _SIZED = 0, 1, 2
_KIND_INTERNAL, _KIND_CLIENT = 1, 3
_STATUS_ERROR = 2


def encode(service: str, spans: Iterable[Span]) -> bytes:
    resource = _attributes(1, {"service.name": service, "service.version": __version__})
    scope = _sized(1, b"wisp") + _sized(2, __version__.encode())
    scope_spans = _sized(1, scope) + b"".join(_sized(2, _span(span)) for span in spans)
    return _sized(1, _sized(1, resource) + _sized(2, scope_spans))


def _span(span: Span) -> bytes:
    fields = [
        _sized(1, bytes.fromhex(span.trace_id)),
        _sized(2, bytes.fromhex(span.id)),
        _sized(4, bytes.fromhex(span.parent_id)),
        _sized(5, span.name.encode()),
        _number(6, _KIND_CLIENT if span.is_request else _KIND_INTERNAL),
        _time(7, span.began),
        _time(8, max(span.began, span.ended)),
        _attributes(9, span.attributes),
    ]
    if span.attributes.get("error.type"):
        fields.append(_sized(15, _number(3, _STATUS_ERROR)))
    return b"".join(fields)


def _attributes(field: int, attributes: Attributes) -> bytes:
    pairs = (
        _sized(1, key.encode()) + _sized(2, _value(value))
        for key, value in attributes.items()
        if value is not None
    )
    return b"".join(_sized(field, pair) for pair in pairs)


def _value(value: str | int) -> bytes:
    return _sized(1, value.encode()) if isinstance(value, str) else _number(3, value)


def _sized(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | _SIZED) + _varint(len(data)) + data


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value % 2**64)


def _time(field: int, milliseconds: int) -> bytes:
    return _varint(field << 3 | _FIXED64) + (milliseconds * 1_000_000).to_bytes(8, "little")


def _varint(value: int) -> bytes:
    """Seven bits to a byte, lowest first. The eighth says that more follow."""
    data = bytearray()
    while value > 0x7F:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])
