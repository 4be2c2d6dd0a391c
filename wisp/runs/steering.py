"""Which queued messages a live Run takes in. No I/O."""

from wisp.records.runs import Mode, Run

# Whatever of these a steering message brings, the live Run must have too.
_ASKED_FOR = "output_schema", "model_params", "max_steps", "max_total_tokens", "max_cost", "timeout_ms"


def wants_to_steer(queued: Run, live: Run) -> bool:
    """A Run that continues a failed turn has no message of its own to give."""
    return queued.options.steer and queued.sender == live.sender and not queued.retry_of


def fits(queued: Run, live: Run) -> bool:
    """Whether the message would get all that it asks for, and no grant that was given for another."""
    asked, has = queued.options, live.options
    return (
        not (asked.grants or has.grants)
        and all(tool in has.tools for tool in asked.tools)
        and all(getattr(asked, name) in (None, getattr(has, name)) for name in _ASKED_FOR)
        and queued.mode in (Mode.POLICY, live.mode)
        and queued.model_preference in (None, live.model_preference)
    )
