"""Which schemas are too small to carry an order."""

import pytest

from wisp.tools.output.bounded import is_bounded, rebuild

FLAG = {"type": "boolean"}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def ranged(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


@pytest.mark.parametrize(
    ("field", "fits"),
    [
        (ranged(1, 256), True),
        (ranged(0, 256), False),
        (ranged(0, 10**30), False),
        ({"type": "number", "minimum": 0, "maximum": 1}, False),
        ({"enum": list(range(256))}, True),
        ({"enum": list(range(257))}, False),
        ({"type": "string", "maxLength": 1}, False),
        ({"type": "array", "items": FLAG, "maxItems": 15}, True),
        ({"type": "array", "items": FLAG, "maxItems": 16}, False),
        ({"type": "array", "items": FLAG}, False),
        ({"type": "array", "items": closed(), "maxItems": 1000}, False),
        ({"type": "array", "items": FLAG, "prefixItems": [{}], "maxItems": 2}, False),
        (closed(inner=FLAG), True),
        (FLAG | {"$ref": "#"}, False),
        (True, False),
    ],
)
def test_a_schema_has_at_most_sixteen_choices_of_256_values(field, fits):
    assert is_bounded(closed(first=FLAG, second=field)) == fits


def test_a_value_is_spelt_as_its_schema_spells_it():
    schema = closed(a={"enum": [{"x": 1, "y": 2}]}, b=ranged(0, 1))
    assert str(rebuild(schema, {"b": 1.0, "a": {"y": 2, "x": 1}})) == "{'a': {'x': 1, 'y': 2}, 'b': 1}"
    with pytest.raises(ValueError, match="does not satisfy"):
        rebuild(schema, {"b": True})
