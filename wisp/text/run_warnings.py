"""The warnings of a Run's outcome, in words for a person."""

_WARNINGS = {
    "connector_unavailable": "The Connector {0} was down: see `wisp connectors show {0}`.",
    "tools_omitted": "The Connector {0} has tools that the proxy refuses: deny those.",
    "history_withheld": (
        "The proxy refused earlier {0}, so the Run went without them."
        " If it could not write or send for that, start a new Session."
    ),
    "context_cut": "The context window was too small, so the model saw only a part of: {}.",
    "answer_cut": "{} reached its length limit, so the answer is not whole. Ask it to go on.",
    "answer_filtered": "A filter or a refusal stopped {}, so the answer is not whole.",
    "tool_call_unparsed": "{} twice wrote a tool call that could not be parsed, so the call did not run.",
    "skill_unreadable": "The skill {} cannot be read, so the Run went without it: see `wisp skills list`.",
    "memory_unreadable": "{} cannot be read, so the Run went without it: is it a UTF-8 file in the Project?",
    "instructions_untrusted": "{} changed during a shell call, and is not obeyed: see `wisp projects trust`.",
    "guard_lifted": "{} was saved during a shell command, which could then change it: check it.",
    "changes_incomplete": "What the shell changed in {} was not recorded, so it cannot be undone.",
    "taint_refused": "{} was refused, because the Session has seen text that you do not vouch for.",
    "project_missing": (
        "The Project's folder {} is gone, so the Run could not use its files."
        " If it was moved, run `wisp projects move OLD NEW`."
    ),
}


def describe_warning(warning: dict[str, str]) -> str:
    return _WARNINGS.get(warning["code"], f"{warning['code']}: {{}}").format(warning["name"])
