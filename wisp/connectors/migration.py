"""Brings a connectors.json that an earlier release wrote up to date, before anything else reads it."""

from wisp.text.jsontext import Json


def migrated(connector: Json) -> Json:
    """Up to 0.2.0, the Telegram Connector held Python's path, and a program that ran a module by name."""
    match connector.get("args"):
        case [*_, "-c", _, _, "wisp.connectors.telegram"]:
            return connector | {"command": "wisp", "args": ["connectors", "serve", "telegram"]}
    return connector
