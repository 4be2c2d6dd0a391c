"""The checker's shortcut answers as jsonschema does."""

import random

from jsonschema import Draft202012Validator

from wisp.text.schema import Checker

RULES = {
    "type": [
        "string",
        "object",
        "integer",
        "number",
        "boolean",
        "array",
        ["string", "null"],
        ["array", "null"],
    ],
    "minLength": [1, 2],
    "maxLength": [0, 2],
    "pattern": ["^a", "c"],
    "enum": [["a"], [1, None]],
    "const": ["a"],
    "minimum": [1, 2],
    "maximum": [0, 1],
    "minItems": [1],
    "maxItems": [0, 1],
    "items": [{"type": "integer"}, {"maxLength": 0}],
    "anyOf": [[{"type": "null"}, {"minLength": 2}], [{"type": "object"}, {"type": "integer"}]],
    "required": [["a"]],
    "additionalProperties": [False, {"type": "string"}],
    "maxProperties": [1],
}


def test_on_random_schemas_and_values():
    def schema(depth):
        made = {name: rng.choice(RULES[name]) for name in rng.sample(sorted(RULES), rng.randrange(3))}
        if depth and rng.random() < 0.6:
            return made | {"type": "object", "properties": {name: schema(depth - 1) for name in "ab"}}
        return made

    def value(depth):
        if depth and rng.random() < 0.6:
            return {name: value(depth - 1) for name in rng.sample("aabbc", rng.randrange(3))}
        return rng.choice(["", "a", "abc", 0, 1, 2, 1.0, 1.5, True, None, [], [1], ["a", 1], {}])

    rng, verdicts = random.Random(1), []
    for _ in range(2000):
        checker = Checker(schema(2), "it")
        for given in (value(2) for _ in range(10)):
            verdicts.append(Draft202012Validator(checker.schema).is_valid(given))
            assert (checker.first_error(given) is None) == verdicts[-1], (checker.schema, given)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
