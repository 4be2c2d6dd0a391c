"""Which queued messages a live Run takes in. No I/O."""

from wisp.records.runs import Mode, Options, Run


def wants_to_steer(queued: Run, live: Run) -> bool:
    """A Run that continues a failed turn has no message of its own to give."""
    return queued.options.steer and queued.sender == live.sender and not queued.retry_of


def fits(queued: Run, live: Run) -> bool:
    """Whether the message would get all that it asks for, and no grant that was given for another."""
    asked, has = queued.options, live.options
    return (
        not (asked.grants or has.grants)
        and all(tool in has.tools for tool in asked.tools)
        and all(wanted in (None, had) for wanted, had in zip(_terms(asked), _terms(has), strict=True))
        and queued.mode in (Mode.POLICY, live.mode)
        and queued.model_preference in (None, live.model_preference)
    )


def _terms(options: Options) -> tuple[object, ...]:
    limits = options.max_steps, options.max_total_tokens, options.max_cost, options.timeout_ms
    return options.output_schema, options.model_params, *limits
