"""The table of providers' errors: what each says, and what that means. `errors.py` applies it.

The patterns stay strings, so that they are compiled at the first error and not at start-up.
"""

from collections.abc import Container
from typing import NamedTuple

from wisp.failures import Blame, Reason
from wisp.proxy.wire.request import Workaround

_ANY = range(1000)
# The statuses that find fault with the request, and not with the account, the rate or the server.
_REFUSED = frozenset(range(500)) - {401, 402, 403, 408, 413, 429}


class Kind(NamedTuple):
    says: str  # a pattern, in any case, for the error's message or one of its codes
    reason: Reason | None = None  # without one, the status decides
    blame: Blame | None = None
    statuses: Container[int] = _REFUSED
    unless: str = ""  # another pattern
    advice: str = ""
    workaround: Workaround | None = None
    status: int = 0  # the one that the provider should have sent
    limit: str = ""  # a pattern that finds the most that the provider would take of what it blames
    final: bool = False  # the turn must not be continued


# The first row that matches decides. An error that matches none is judged by its status.
KINDS = (
    # OpenAI's safety stop, after which it asks for no retry and no further action.
    Kind(
        r"misalignment_policy_violation",
        Reason.NOT_ENTITLED,
        statuses=_ANY,
        advice="the provider's safety monitor stopped it; review what the agent did, and start a new Session",
        final=True,
    ),
    # The account.
    Kind(r"^billing_unavailable$", Reason.BILLING_UNAVAILABLE, statuses=_ANY),
    Kind(r"^openrouter_in_flight_budget$", Reason.RATE_LIMIT, statuses=_ANY, status=429),
    Kind(
        r"insufficient_quota|^billing_(error|hard_limit_reached)$|enforced_spend_limit_reached"
        r"|credit balance is too low|reached your.{0,30}? usage limits|used all available credits"
        r"|^Key limit exceeded|budget limit exceeded|^budget_exceeded$|budget has been exceeded",
        Reason.QUOTA_EXHAUSTED,
        statuses=_ANY,
    ),
    Kind(r"\blimit: 0\b", Reason.QUOTA_EXHAUSTED, statuses={429}, advice="its plan has none for this model"),
    Kind(r"^\w+PerDay[\w-]*$", Reason.QUOTA_EXHAUSTED, statuses={429}, advice="today's is used up"),  # Gemini
    Kind(r"API key (not valid|expired)|(incorrect|pass a valid) API key", statuses={400}, status=401),
    Kind(
        r"anthropic-workspace-id",
        Reason.NOT_ENTITLED,
        advice="this key needs its workspace's id: set anthropic-workspace-id in proxyHeaders",
    ),
    Kind(
        r"organization_on_hold|(organization|workspace|account) (has been|is) (disabled|suspended|on hold)",
        Reason.NOT_ENTITLED,
        statuses=_REFUSED | {403},
        advice="the provider has suspended the account; see its console, or log in with another key",
    ),
    Kind(r"^model_not_found$", Reason.NOT_ENTITLED, statuses=_REFUSED | {500}),
    # One request that is over a rate by itself, so that waiting cannot help.
    Kind(
        r"request too large.{0,200}?output tokens per",
        Reason.RATE_LIMIT,
        Blame.OUTPUT,
        statuses={413, 429},
        limit=r"Limit (\d{1,9})",
        advice="the account's output tokens a minute are fewer than one answer's limit; check modelParams",
    ),
    Kind(r"request too large.{0,200}?tokens per", Reason.CONTEXT_OVERFLOW, statuses={429}),
    # The server, whatever status it gives.
    Kind(r"^overloaded_error$|^server_is_overloaded$|^slow_down$", statuses=_REFUSED | {500}, status=529),
    Kind(r"^output_parse_failed$", Reason.SERVER_ERROR),  # Groq could not read what its model wrote
    Kind(r"^tool_use_failed$", blame=Blame.CALL, statuses=_ANY),
    # The window.
    Kind(
        r"context[ _](length|window|size|limit)|reduce the length|range of input length"
        r"|max(imum)?( allowed)?[ _](prompt|model|input|seq|sequence)[ _](len|tokens)"
        r"|(prompt|input|conversation|messages?)( is| was| are)?[ _]too[ _](long|large)"
        r"|(input|prompt|message) (token count|tokens|length).{0,80}?(exceed|longer than|too (long|large))"
        r"|exceed.{0,40}?(token limit|maximum number of tokens)|token limit exceeded|prompt exceeds max"
        r"|\]\.(content|text|output)\W+string too long|too many (input )?tokens"
        r"|max_new_tokens. must be <=|max_tokens must be at least 1, got -",
        Reason.CONTEXT_OVERFLOW,
        statuses=_REFUSED | {*range(500, 600)},
        # Errors about rate limits, or an impossible `max_tokens`, use the same words.
        unless=r"rate.limit|per (minute|hour|day)|please wait"
        r"|max_(completion_)?tokens\S* (cannot be greater|must be less) than",
    ),
    Kind(
        r"model_decommissioned|DeploymentNotFound|no endpoints found for|^model: \S+$"
        r"|(unknown|invalid|no such|unsupported|not a valid)[ _]model\b(?! (output|param))"
        r"|\bmodels?[ /]?\S{0,200} (is |was |does )?not (found|exist)",
        Reason.NOT_ENTITLED,
    ),
    # The same request in another form.
    Kind(
        r"missing.{0,20}?reasoning_content|reasoning_content.{0,80}?(missing|passed back|required)",
        workaround=Workaround.EMPTY_REASONING,
    ),
    Kind(r"missing.{0,20}?thought_signature", workaround=Workaround.DUMMY_SIGNATURES),
    Kind(
        r"""reasoning_(content|details)|messages.{0,60}?['".]reasoning\b|encrypted content is not supp""",
        workaround=Workaround.NO_REASONING,
    ),
    Kind(
        r"(thinking|thought).{0,40}?signature|signature.{0,40}?thinking|encrypted.content|'rs_\w+'"
        r"|thinking.{0,80}?cannot be modified|unknown parameter\W*input\[",
        workaround=Workaround.NO_OLD_REASONING,
    ),
    Kind(r"tool call id.{0,200}?length of 9", workaround=Workaround.SHORT_IDS),
    Kind(r"role 'user' after role 'tool'", workaround=Workaround.REPLY_AFTER_RESULTS),
    Kind(r"anthropic-version", blame=Blame.SETTINGS, workaround=Workaround.ANTHROPIC_HEADERS),
    Kind(r"stream_options", blame=Blame.SETTINGS, workaround=Workaround.NO_STREAM_OPTIONS),
    Kind(r"cache_control", blame=Blame.SETTINGS, workaround=Workaround.NO_CACHE_MARKS),
    Kind(r"eager_input_streaming", blame=Blame.SETTINGS, workaround=Workaround.NO_EAGER_INPUT),
    # The settings.
    Kind(
        r"not support tools|that support tool use|--enable-auto-tool-choice|requires --jinja",
        blame=Blame.SETTINGS,
        statuses=_ANY,
        advice="this model, or its server, takes no tools; change it, or run: wisp permissions set '*' deny",
    ),
    Kind(
        r"(?<!POST /)v1/responses|responses API",
        blame=Blame.SETTINGS,
        statuses=_ANY,
        advice="this model needs proxyApi set to responses",
    ),
    Kind(
        r"(unsupported|unknown|unrecognized) (parameter|request argument)(?!\W*\w+\[)"
        r"|max_(completion_|output_)?tokens\S* (is too large|cannot be greater|must be less|\d+ > )",
        blame=Blame.SETTINGS,
        statuses=_ANY,
        advice="check modelParams",
    ),
    # What was sent.
    Kind(r"schema|grammar|tools(\.|\[)\d|function_?declarations", blame=Blame.TOOLS),
    Kind(
        r"content[ _](management |usage )?(filter|policy)|^(bio|cyber)_policy$|^invalid_prompt$"
        r"|data_inspection_failed|inappropriate content|content exists risk|prohibited_content"
        r"|(input|prompt|message|content) (was|is|has been) flagged",
        blame=Blame.CONTENT,
        statuses=_REFUSED | {403},
        unless=r"<html|<!doctype",  # a firewall's page, which knows nothing of the conversation
    ),
    Kind(
        r"too many images|at most \d+ image|many-image",
        blame=Blame.ATTACHMENTS,
        limit=r"(?:up to|at most) (\d{1,4}) image",
        advice="send fewer images in one message",
    ),
    Kind(
        r"image[ _]input|(invalid|unsupported)[ _](image|file|pdf)|^image_\w+$|multimodal|\bpdf pages"
        r"|\.(image|document|pdf)\.source|image_url|not support (images?|vision)|image (exceeds|is too)"
        r"|(process|decode|download|load)(ing)? (the )?image",
        blame=Blame.ATTACHMENTS,
        statuses=_REFUSED | {500},  # llama.cpp's, for a model that cannot see
        unless=r"<html|<!doctype",
        advice="the model does not take this image or file",
    ),
)

REASON_OF_STATUS = {
    401: Reason.NOT_ENTITLED,
    402: Reason.QUOTA_EXHAUSTED,
    403: Reason.NOT_ENTITLED,
    408: Reason.SERVER_ERROR,
    413: Reason.CONTEXT_OVERFLOW,
    429: Reason.RATE_LIMIT,
} | dict.fromkeys(range(500, 1000), Reason.SERVER_ERROR)

# The status that an error inside a stream stands for, by its type or code.
STATUS_OF_CODE = {
    r"rate_limit\w*": 429,
    r"authentication_error|invalid_api_key": 401,
    r"billing_error": 402,
    r"permission_error": 403,
    r"not_found_error": 404,
    r"request_too_large": 413,
    r"invalid_\w+|\w*image\w*|\w+_policy\w*|content_filter|data_inspection_failed": 400,
}
