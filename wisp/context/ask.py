"""Asks the model for a Run's next step. Every reason to ask again is in this file, in two lists.

A provider may refuse a whole request over one word, one image or one tool's schema, and every later request
would carry that again. Errors rarely say where it is. So an error that names the content, or an unexplained
one that comes twice, costs the Run the next thing on the list that could be the cause. No other error costs
any history, and nothing stored changes.

The channel, below this, only ever sends the same conversation again: after an outage, or in another spelling.
"""

from collections.abc import Callable, Sequence
from datetime import tzinfo
from functools import partial
from typing import Protocol

import anyio

from wisp.context import prompt, silent_cuts
from wisp.context.compaction import Compactor
from wisp.context.history import OLD_RESULT_CHARS, Context
from wisp.context.summary import Summariser
from wisp.context.withholding import Withheld
from wisp.failures import Blame, ProxyError, Reason
from wisp.records.messages import NO_REPLY, Message, Role
from wisp.records.model import Finish, Model, ModelRequest, Reply
from wisp.records.runs import Run
from wisp.store import history, seen
from wisp.store.store import Store
from wisp.text.sanitize import clip

MAX_OVERFLOWS = 3
_THREAD_TOKENS = 300_000  # a larger request is too slow to render on the event loop
_BAD_CALL = (
    "That tool call could not be parsed, so nothing ran. Make it again as a real tool call, not as text, with"
    " the arguments that the tool declares."
)


class Requester(Protocol):
    """The Run on whose behalf the model is asked."""

    async def request(self, request: ModelRequest, *, is_step: bool) -> Reply: ...

    def discard_reply(self) -> None: ...

    def warn(self, code: str, *names: str) -> None: ...


class Asker:
    def __init__(
        self,
        store: Store,
        run: Run,
        requester: Requester,
        model: Model,
        template: ModelRequest,
        zone: tzinfo | None,
    ) -> None:
        """`template` is the request, less its messages."""
        self._store = store
        self._session_id = run.session_id
        self._requester = requester
        self._model = model
        self._template = template
        self._context = Context(store.history, run.session_id, template.system, model.id, zone)
        self._summariser = Summariser(template, partial(self._request, is_step=False))
        self._compactor = Compactor(self._context, model, template.tools, self._summariser)
        self._withheld = Withheld(store, run, self._context, self._summariser)
        self._overflows = 0  # in this step
        self._correction: list[Message] = []  # of a call in this step that could not be parsed

    @property
    def lacks_history(self) -> bool:
        """Whether the model wrote its last reply without some of the history, or a summary of that."""
        return bool(self._withheld.parts)

    async def ask(self, asides: Sequence[Message] = ()) -> Reply:
        """`asides` are sent after the conversation, and are no part of history. Raises RunFailure."""
        # Each of these changes the request and gives True, or gives False if it cannot help.
        after_an_error: list[Callable[[ProxyError], bool]] = [
            self._drop_blamed_tools,
            self._drop_attachments,
            self._drop_refused_text,
            self._compact_further,
        ]
        after_a_reply: list[Callable[[Reply], bool]] = [self._drop_filtered_text, self._correct_bad_call]

        self._overflows, self._correction = 0, []
        self._context.catch_up()
        request = await self._build(asides)
        while True:
            try:
                reply = await self._request(request, is_step=True)
            except ProxyError as error:
                if not any(remedy(error) for remedy in after_an_error):
                    raise
                refused, request = request, await self._build(asides)
                if request == refused:
                    raise
            else:
                if not any(remedy(reply) for remedy in after_a_reply):
                    await self._remember_what_was_taken(reply)
                    return reply
                self._requester.discard_reply()
                request = await self._build(asides)

    async def _request(self, request: ModelRequest, *, is_step: bool) -> Reply:
        """An unexplained refusal may be a passing one, so before it costs anything it must come again."""
        try:
            return await self._request_uncut(request, is_step=is_step)
        except ProxyError as error:
            if not (error.is_unexplained and (self._context.can_leave_out or not is_step)):
                raise
        try:
            return await self._request_uncut(request, is_step=is_step)
        except ProxyError as error:
            error.repeated = True
            raise

    async def _request_uncut(self, request: ModelRequest, *, is_step: bool) -> Reply:
        silent_cuts.check_request(request, self._model)
        reply = await self._requester.request(request, is_step=is_step)
        try:
            silent_cuts.check_reply(request, reply, self._model)
        except ProxyError:
            if is_step:
                self._requester.discard_reply()
            raise
        return reply

    async def _build(self, asides: Sequence[Message]) -> ModelRequest:
        if await self._compactor.fit() > _THREAD_TOKENS:
            messages = await anyio.to_thread.run_sync(self._context.render)
        else:
            messages = self._context.render()
        system = self._template.system + (prompt.WITHHELD_SECTION if self.lacks_history else "")
        return self._template._replace(system=system, messages=[*messages, *asides, *self._correction])

    async def _remember_what_was_taken(self, reply: Reply) -> None:
        context = self._context
        if self._summariser.left_out or context.summary_is_cut:
            self._requester.warn("context_cut", "history")
        if cut := context.cut_unseen:
            self._requester.warn("context_cut", *context.tools_cut_unseen)
            await self._store.db.write(*(seen.forget(self._session_id, position) for position in cut))
        context.compaction = context.compaction._replace(max_result_chars=None)
        if self.lacks_history:
            if not reply.is_refusal:
                self._requester.warn("history_withheld", *self._withheld.parts)
                await self._withheld.accepted()
        elif self._summariser.worth_storing and context.compaction != context.stored_compaction:
            # Stored only now, so that a message which could never fit has not cost the Session its detail,
            # and only for the whole history, so that the summary of a part does not replace the Session's.
            await self._store.db.write(history.save_compaction(self._session_id, context.compaction))
            context.stored_compaction = context.compaction

    # After an error.

    def _drop_blamed_tools(self, error: ProxyError) -> bool:
        """Only a Connector's can go. An error that names none costs them all."""
        tools = self._template.tools
        suspects = {tool for tool in tools if tool.connector and error.tool in (None, tool.name)}
        if error.blame is not Blame.TOOLS or not suspects:
            return False
        self._requester.warn("tools_omitted", *sorted({str(tool.connector) for tool in suspects}))
        self._template = self._template._replace(tools=[tool for tool in tools if tool not in suspects])
        return True

    def _drop_attachments(self, error: ProxyError) -> bool:
        blamed = error.blame is Blame.ATTACHMENTS
        may_help = blamed or error.may_be_content or error.reason is Reason.CONTEXT_OVERFLOW
        if not (may_help and self._context.drop_old_attachments(error.limit)):
            return False
        self._requester.warn("history_withheld", "attachments")
        return True

    def _drop_refused_text(self, error: ProxyError) -> bool:
        return error.may_be_content and self._withheld.withhold_more()

    def _compact_further(self, error: ProxyError) -> bool:
        if error.reason is not Reason.CONTEXT_OVERFLOW or self._overflows == MAX_OVERFLOWS:
            return False
        self._overflows += 1
        self._compactor.aim_lower()
        return True

    # After a reply that cannot be used.

    def _drop_filtered_text(self, reply: Reply) -> bool:
        return reply.is_refusal and self._withheld.withhold_more()

    def _correct_bad_call(self, reply: Reply) -> bool:
        if reply.finish is not Finish.BAD_CALL or self._correction:
            return False
        written = clip(reply.text, OLD_RESULT_CHARS) or NO_REPLY
        self._correction = [Message(-1, Role.ASSISTANT, written, 0), Message(-1, Role.USER, _BAD_CALL, 0)]
        return True
