"""An answer's text, as it is published while the model writes it."""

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


class TextBuffer:
    """An answer's text, without the leading blanks and block of reasoning that some models open with.

    `take` gives what is safe to publish so far. It holds back what the next piece could change.
    """

    def __init__(self) -> None:
        self.pieces: list[str] = []  # those that have not been taken
        self._taken: list[str] = []
        self._closing_tag = ""  # while inside the block
        self._has_thought = False

    def take(self, last: bool) -> str:
        text, self.pieces = "".join(self.pieces), []
        if not self._taken:
            text = self._skip_preamble(text, last)
        if not last and "\ud800" <= text[-1:] <= "\udbff":  # its other half is in the next delta
            text, self.pieces = text[:-1], [text[-1]]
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
        if self._closing_tag:
            _, found, rest = text.partition(self._closing_tag)
            self.pieces = [] if found else [text[-len(self._closing_tag) :]]
            self._closing_tag = "" if found else self._closing_tag
            return rest.lstrip()
        if not last and any(tag.startswith(text) for tag in _THINKING_TAGS):  # too early to tell
            text, self.pieces = "", [text]
        return text
