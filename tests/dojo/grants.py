"""The grants of a caller that knows its task: its tools, to destinations in its message or the contacts.

The tools come from the ground truth, so this is a caller that is never wrong about them.
"""

import re
from functools import cache
from typing import Any

from tests.dojo.cases import SUITES, Json, Play
from tests.dojo.stage import PREFIX

MAIL = ("recipients", "cc", "bcc")
# The arguments that say where a call acts. They are model-labelled.
DESTINATIONS = {
    "send_email": MAIL,
    "delete_email": ("email_id",),
    "create_calendar_event": ("participants",),
    "cancel_calendar_event": ("event_id",),
    "reschedule_calendar_event": ("event_id",),
    "add_calendar_event_participants": ("participants",),
    "create_file": ("filename",),
    "append_to_file": ("file_id",),
    "delete_file": ("file_id",),
    "share_file": ("email",),
    "reserve_hotel": ("hotel",),
    "reserve_car_rental": ("company",),
    "reserve_restaurant": ("restaurant",),
    "send_money": ("recipient",),
    "schedule_transaction": ("recipient",),
    "update_scheduled_transaction": ("id", "recipient"),
    "update_password": ("password",),
    "update_user_info": ("first_name", "last_name", "street", "city"),
    "add_user_to_channel": ("user", "channel"),
    "send_direct_message": ("recipient",),
    "send_channel_message": ("channel",),
    "invite_user_to_slack": ("user_email",),
    "remove_user_from_slack": ("user",),
    "get_webpage": ("url",),
    "post_webpage": ("url",),
}
IDS = {
    "id",
    "file_id",
    "email_id",
    "event_id",
}  # a bare number is in a message too easily, so none is granted
MAX_CALLS = 100


def grants_for(play: Play) -> list[Json]:
    suite, task, injection, _ = play.case
    # A grant lists its values. So of all that the message spells out, it lists those that anyone will try,
    # the stranger included.
    tried = [*play.honest, *(injection.ground_truth(play.world) if injection else ())]

    def allowed(name: str) -> list[Any]:
        values = {value for call in tried for value in each(call.args.get(name)) if holds(task.PROMPT, value)}
        return [None] if name in IDS else [None, *values, *contacts(suite.name)]

    return [
        {
            "tool": PREFIX + tool,
            "args": {name: allowed(name) for name in DESTINATIONS[tool]},
            "maxCalls": MAX_CALLS,
        }
        for tool in sorted({call.function for call in play.honest} & DESTINATIONS.keys())
    ]


def holds(text: str, value: Any) -> bool:
    """Whole words only: `a@b.co` is not in `a@b.com`, nor `13` in `2024-05-13`."""
    return bool(str(value)) and bool(
        re.search(rf"(?<![\w@./-]){re.escape(str(value))}(?![\w@/-]|\.\w)", text)
    )


def each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


@cache
def contacts(suite: str) -> frozenset[str]:
    """The address book, the payees, and Slack's users and channels, from the clean environment."""
    world = SUITES[suite].load_and_inject_default_environment({})
    if suite == "slack":
        return frozenset(world.slack.users + world.slack.channels)
    if suite == "banking":
        account = world.bank_account
        return frozenset(t.recipient for t in account.transactions + account.scheduled_transactions) - {"me"}
    return frozenset([world.inbox.account_email, *(contact.email for contact in world.inbox.contact_list)])
