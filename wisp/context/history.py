"""A Session's history as the model is shown it. Nothing here changes what is stored."""

from datetime import datetime, tzinfo
from functools import lru_cache
from operator import attrgetter

from wisp.context.reminders import REMINDER
from wisp.context.sizes import BYTES_PER_TOKEN, MESSAGE_BYTES, message_size, size
from wisp.context.turns import opens_turn, well_formed, with_every_result
from wisp.records.messages import FROM_USER, NO_REPLY, Compaction, Message, Role
from wisp.store.history import History
from wisp.text.sanitize import clip, frame

OLD_RESULT_CHARS = 400
MAX_ATTACHMENT_BYTES = 16 * 2**20  # in a request, besides those of the live turn's own message

_WITHHELD = "[This result is withheld, because the provider refused it. The call may have acted.]"
_NOT_SHOWN = "[Its image or file cannot be shown to you here. Do not read it again; say so if it matters.]"
_CUT_UNSEEN = frame(
    "note",
    "Results were cut to fit your context. To read the rest, make fewer calls at once, or ask for a part, as"
    " with fs_read's offset and limit. Do not repeat a call that changes something.",
)
_SOME_NOT_SHOWN = "[Only the last of its images or files can be shown to you here.]"
_NO_ROOM = "[Its image or file has made way for newer ones. To see it, read it again, with fewer others.]"
# Some providers take a user's message only after an assistant's.
_BEFORE_STEER = "(You have written again. I will read that, and go on.)"
_STOPPED = "(I was stopped here.)"
_KEPT = "Word for word from before. The owner's earlier requests are dealt with; standing orders still hold."
_STEERED = "After the message below, the owner added this, which still holds:"


class Context:
    def __init__(
        self, history: History, session_id: str, system: str, model: str, zone: tzinfo | None
    ) -> None:
        """`zone` is the owner's, or None for the system's."""
        self.system = system
        self.compaction = self.stored_compaction = history.compaction(session_id)
        self.messages: list[Message] = []  # the first one opens a turn, and the last turn is the live one
        self.reminders: list[int] = []  # the indexes of the results that one follows
        self._history = history
        self._session_id = session_id
        self._model = model
        self._zone = zone
        self._next_position = 0
        self._notices: list[tuple[int, str]] = []
        self._load(self.compaction.messages_from)

    # Reading.

    def _load(self, position: int) -> None:
        stored = self._history.since(self._session_id, position)
        if self.compaction.pinned >= 0:
            stored[:0] = self._history.at(self._session_id, self.compaction.pinned)
        self._next_position = stored[-1].position + 1
        self.messages = well_formed(stored)
        self._load_attachments()

    def start_from(self, position: int) -> None:
        """Go without the turns before `position`, and without the summary, which may tell of them."""
        self.compaction = Compaction()
        self._load(position)

    def catch_up(self) -> None:
        """Add the steps that the Run has stored since."""
        self._notices = self._history.notices(self._session_id)
        if stored := self._history.since(self._session_id, self._next_position):
            self._next_position = stored[-1].position + 1
            self.messages += with_every_result(stored)
            self._load_attachments()

    def _load_attachments(self) -> None:
        """A large image counts few tokens, so the window alone would let them pile up without bound."""
        messages = self.messages
        if not any(map(attrgetter("parts_bytes"), messages)):
            return
        self.compaction = self.compaction._replace(attachments_from=self._attachments_from())
        for index in self._with_attachments():
            if messages[index].position < self.compaction.attachments_from:
                messages[index] = _without_attachments(messages[index], _NO_ROOM)
        for index, message in enumerate(messages):
            if message.parts_bytes and not message.parts:
                messages[index] = message._replace(parts=self._history.parts_of(self._session_id, message))

    def _attachments_from(self) -> int:
        """Once they pass their bound, the oldest go.

        The latest step's may fill all the room. Earlier ones give way down to half of it, so that the next
        cut, which spoils the provider's cache, is a long way off.
        """
        start, latest_step = self.compaction.attachments_from, self.latest_step
        sent = [i for i in self._with_attachments() if self.messages[i].position >= start]
        total = sum(self.messages[i].parts_bytes for i in sent)
        if total > MAX_ATTACHMENT_BYTES:
            for index in sent:
                if total <= (MAX_ATTACHMENT_BYTES if index > latest_step else MAX_ATTACHMENT_BYTES // 2):
                    break
                total -= self.messages[index].parts_bytes
                start = self.messages[index].position + 1
        return start

    def _with_attachments(self) -> list[int]:
        """The live turn's own message is not among them, since it always keeps its own."""
        opening = self.opening
        return [i for i, message in enumerate(self.messages) if message.parts_bytes and i != opening]

    @property
    def opening(self) -> int:
        """The index of the message that opened the live turn."""
        return next(i for i in reversed(range(len(self.messages))) if opens_turn(self.messages, i))

    @property
    def latest_step(self) -> int:
        """The index of the live turn's last reply, or of its opening message if it has had none."""
        backwards = reversed(range(len(self.messages)))
        return next(i for i in backwards if self.messages[i].role not in (Role.TOOL, Role.STEER))

    # What is sent.

    def render(self) -> list[Message]:
        """The user's messages get their time, and results a frame."""
        rendered = [self._stamped(self.messages[0], self._preface())]
        for message in self.messages[1:]:
            if message.role in FROM_USER:
                rendered.append(self._stamped(message))
            elif message.role == Role.ASSISTANT:
                rendered.append(message if message.text and not message.failed else _as_sent(message))
            else:
                result = self._shortened(message)
                rendered.append(result._replace(text=frame("result", result.text)))
        notes = [(index, REMINDER) for index in self.reminders]
        if cut := self._cut_unseen():
            notes.append((cut[-1], _CUT_UNSEEN))
        for index, note in notes:
            rendered[index] = rendered[index]._replace(text=f"{rendered[index].text}\n{note}")
        for position, notice in self._notices:
            self._add_notice(rendered, position, frame("note", notice))
        for index in reversed([i for i, message in enumerate(self.messages) if message.role == Role.STEER]):
            rendered.insert(index, Message(rendered[index].position, Role.ASSISTANT, _BEFORE_STEER, 0))
        return rendered

    def _add_notice(self, rendered: list[Message], position: int, note: str) -> None:
        """It goes with the first message for the model that came after it, or else with the last."""
        after = (
            i for i, each in enumerate(rendered) if each.position >= position and each.role != Role.ASSISTANT
        )
        index = next(after, -1)
        message = rendered[index]
        parts = [note, *message.parts] if message.parts and not message.call_id else message.parts
        rendered[index] = message._replace(text=f"{note}\n{message.text}", parts=parts)

    def _preface(self) -> str:
        """What stands for the part of the conversation that compaction has taken out."""
        summary, sections = self.compaction.summary, []
        if summary:
            summary = clip(summary, OLD_RESULT_CHARS) if self.summary_is_cut else summary
            sections.append(frame("summary", summary, of="the conversation and your work so far"))
        if self.compaction.kept:
            sections.append(_KEPT)
        for kept in self.compaction.kept:
            wrote = _STEERED if kept.position > self.messages[0].position else "The owner wrote earlier:"
            lead = wrote if kept.role == Role.USER else "You loaded this skill:"
            sections.append(f"{lead}\n{kept.text}")
        return "\n\n".join(sections)

    def _stamped(self, message: Message, preface: str = "") -> Message:
        lead = _stamp(message.created_at // 60_000, self._zone)
        if preface:
            lead = f"{preface}\n{lead}"
        parts = [lead, *message.parts] if message.parts else ()
        return Message(message.position, Role.USER, f"{lead}\n{message.text}", message.created_at, parts)

    def _shortened(self, result: Message) -> Message:
        if result.position < self.compaction.whole_results_from:
            return result._replace(text=clip(result.text, OLD_RESULT_CHARS), parts=())
        limit = self.compaction.max_result_chars
        return result._replace(text=clip(result.text, limit)) if limit else result

    @property
    def summary_is_cut(self) -> bool:
        """It gives way last, once the results can be cut no further."""
        return self.compaction.max_result_chars == OLD_RESULT_CHARS < len(self.compaction.summary)

    @property
    def cut_unseen(self) -> list[int]:
        """The positions of the latest step's results that are shortened before the model has seen them."""
        return [self.messages[index].position for index in self._cut_unseen()]

    @property
    def tools_cut_unseen(self) -> list[str]:
        cut = {self.messages[index].call_id for index in self._cut_unseen()}
        return [call.name for call in self.messages[self.latest_step].calls if call.id in cut]

    def _cut_unseen(self) -> list[int]:
        results = enumerate(self.messages[self.latest_step + 1 :], self.latest_step + 1)
        return [
            index
            for index, result in results
            if result.call_id and self._shortened(result).text != result.text
        ]

    # Sizes. They are worked out without rendering, which is slow for large results.

    def tokens(self, sizes: list[int]) -> int:
        notes = len(self.reminders) * len(REMINDER)
        if self.compaction.max_result_chars:
            notes += len(_CUT_UNSEEN)
        return (MESSAGE_BYTES + size(self.system) + sum(sizes) + notes) // BYTES_PER_TOKEN

    def sizes(self) -> list[int]:
        """Each message's size. The first includes the preface, which is sent as a part of it."""
        sizes = [
            message_size(self._shortened(message) if message.call_id else message, self._model)
            for message in self.messages
        ]
        sizes[0] += size(self._preface())
        return sizes

    # Leaving things out. Each says whether it found any.

    @property
    def can_leave_out(self) -> bool:
        return bool(
            self.opening or self.compaction.summary or self.compaction.kept or self._with_attachments()
        )

    def drop_old_attachments(self, limit: int | None) -> bool:
        """Keep the newest `limit` of the request's images and files, or else half of those that can go."""
        sent = {i: self.messages[i] for i in self._with_attachments()}
        sent = {i: each for i, each in sent.items() if not each.call_id or self._shortened(each).parts}
        count = sum(map(_count_attachments, sent.values()))
        over = count + _count_attachments(self.messages[self.opening]) - limit if limit else 0
        to_drop = over if over > 0 else (count + 1) // 2
        for index, message in sent.items():
            if to_drop >= _count_attachments(message):
                self.messages[index] = _without_attachments(message, _NOT_SHOWN)
            elif to_drop > 0:
                self.messages[index] = _without_first_attachments(message, to_drop)
            to_drop -= _count_attachments(message)
        return bool(sent)

    def drop_abandoned_results(self) -> bool:
        """The results of an abandoned turn may be why it failed."""
        found = abandoned = False
        for index, message in reversed(list(enumerate(self.messages))):
            if message.stands_in:
                abandoned |= message.role == Role.ASSISTANT  # the last message of such a turn
            elif abandoned and message.role == Role.TOOL:
                self.messages[index] = message._replace(
                    text=_WITHHELD, parts=(), parts_bytes=0, stands_in=True
                )
                found = True
            if opens_turn(self.messages, index):
                abandoned = False
        return found


def _as_sent(reply: Message) -> Message:
    if reply.failed:
        return reply._replace(text=f"{reply.text}\n{_STOPPED}".lstrip(), failed=False)
    return reply if reply.calls else reply._replace(text=NO_REPLY)


def _count_attachments(message: Message) -> int:
    return sum(not isinstance(part, str) for part in message.parts)


def _without_attachments(message: Message, note: str) -> Message:
    """A user's text has placeholders for them already."""
    text = f"{message.text}\n{note}" if message.call_id else message.text
    return message._replace(text=text, parts=(), parts_bytes=0)


def _without_first_attachments(message: Message, count: int) -> Message:
    if message.call_id:
        return message._replace(text=f"{message.text}\n{_SOME_NOT_SHOWN}", parts=message.parts[count:])
    places = [i for i, part in enumerate(message.parts) if not isinstance(part, str)][:count]
    parts = ["[not shown]" if i in places else part for i, part in enumerate(message.parts)]
    return message._replace(parts=parts)


@lru_cache(maxsize=4096)  # without it, a long Session spends a third of its time here
def _stamp(minute: int, zone: tzinfo | None) -> str:
    local = datetime.fromtimestamp(60 * minute, zone).astimezone(zone)
    return f'<wisp:sent at="{local:%a} {local.isoformat(timespec="minutes").replace("+00:00", "Z")}"/>'
