"""Schemathesis hooks. They lead its requests to things that exist, and keep them inside the test's Project."""

import os

import schemathesis

PROJECT = os.environ["FUZZ_PROJECT"]
KNOWN = {"sessions": os.environ["FUZZ_SESSION"], "runs": os.environ["FUZZ_RUN"]}


@schemathesis.hook
def before_call(context, case, kwargs):
    for fields in (case.body, case.query):
        root = fields.get("projectRoot") if isinstance(fields, dict) else None
        if isinstance(root, str) and (root.startswith("/") or 0 < len(root) < 12):
            fields["projectRoot"] = PROJECT
    if isinstance(case.body, dict) and case.body.get("input"):  # with a skill too, it would only be refused
        case.body.pop("skill", None)
        case.body.pop("arguments", None)
    given = (case.path_parameters or {}).get("id")
    if case.method == "DELETE":
        if given == KNOWN["sessions"]:  # it learns ids from listings, and later requests need this one
            case.path_parameters["id"] = "ses_spared"
    elif isinstance(given, str) and len(given) < 12:
        case.path_parameters["id"] = KNOWN[case.path.split("/")[2]]
