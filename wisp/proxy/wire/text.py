"""An answer's text and reasoning, as they are published while the model writes them."""

from wisp.text import jsontext

# How models mark their reasoning, where no parser of the server's has taken it out.
_THINKING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
}


class ReasoningBuffer:
    """Reasoning that has not been published. What goes back to the model is kept by each API's parser."""

    def __init__(self) -> None:
        self.has_begun = False
        self._pending = ""
        self._part: object = None

    def add(self, piece: str, part: object = None) -> None:
        """A piece of another `part` than the last begins a paragraph."""
        if not self.has_begun:
            piece = piece.lstrip()
        if piece:
            self._pending += f"\n\n{piece}" if self.has_begun and part != self._part else piece
            self.has_begun, self._part = True, part

    def take(self) -> str:
        text, self._pending = _split_off_half_pair(self._pending)
        return jsontext.fix_surrogates(text)


def _split_off_half_pair(text: str) -> tuple[str, str]:
    """The other half of a surrogate pair is in the next delta."""
    return (text[:-1], text[-1]) if "\ud800" <= text[-1:] <= "\udbff" else (text, "")


class TextBuffer:
    """An answer's text, without the leading blanks and block of reasoning that some models open with.

    `take` gives what is safe to publish so far. It holds back what the next piece could change.
    The block goes to `reasoning`.
    """

    def __init__(self, reasoning: ReasoningBuffer) -> None:
        self._reasoning = reasoning
        self.pieces: list[str] = []  # those that have not been taken
        self._taken: list[str] = []
        self._closing_tag = ""  # while inside the block
        self._has_thought = False

    def take(self, last: bool) -> str:
        text, self.pieces = "".join(self.pieces), []
        if not self._taken:
            text = self._skip_preamble(text, last)
        if not last:
            text, half = _split_off_half_pair(text)
            self.pieces += half
        if text := jsontext.fix_surrogates(text):
            self._taken.append(text)
        return text

    @property
    def is_thinking(self) -> bool:
        return bool(self._closing_tag)

    def whole(self) -> str:
        return "".join(self._taken)

    def _skip_preamble(self, text: str, last: bool) -> str:
        text = text if self._closing_tag else text.lstrip()
        for opening, closing in _THINKING_TAGS.items():
            if not self._has_thought and text.startswith(opening):
                self._closing_tag, self._has_thought = closing, True
                text = text.removeprefix(opening)
        if self._closing_tag:
            thought, found, rest = text.partition(self._closing_tag)
            if not (found or last):  # its end may be the start of the tag
                thought, self.pieces = text[: -len(self._closing_tag)], [text[-len(self._closing_tag) :]]
            self._reasoning.add(thought)
            self._closing_tag = "" if found else self._closing_tag
            return rest.lstrip()
        if not last and any(tag.startswith(text) for tag in _THINKING_TAGS):  # too early to tell
            text, self.pieces = "", [text]
        return text
