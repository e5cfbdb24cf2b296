"""Turns frames that each hold all the text so far into the pieces that are new."""

from bisect import bisect_left
from collections.abc import Iterable

from llm_server.protocol.errors import MalformedOutput

HALF_A_CHARACTER = "\ufffd"
MAX_HELD_CHARACTERS = 256


class GrowingText:
    """Holds back an ending that the engine may yet change: half a character, or the start of one of `removable`."""

    def __init__(self, removable: Iterable[str] = ()) -> None:
        self._removable = sorted(set(removable))
        self._reach = min(MAX_HELD_CHARACTERS, max(map(len, self._removable), default=0))
        self._sent = ""

    def advance(self, text: str) -> str:
        return self._take(self._settled(text.rstrip(HALF_A_CHARACTER)))

    def finish(self, text: str) -> str:
        """What is new in the last frame, whose ending is final."""
        return self._take(text)

    def _settled(self, text: str) -> str:
        for start in range(max(0, len(text) - self._reach), len(text)):
            ending = text[start:]
            at = bisect_left(self._removable, ending)
            if at < len(self._removable) and self._removable[at].startswith(ending):
                return text[:start]
        return text

    def _take(self, text: str) -> str:
        if text.startswith(self._sent):
            start = len(self._sent)
        elif self._sent.startswith(text):
            return ""
        else:
            start = self._end_of_sent_in(text)
            if start < 0:
                return ""
        self._sent = text
        return text[start:]

    def _end_of_sent_in(self, text: str) -> int:
        """Where the sent part ends, once a tokenizer has tidied spaces away in it. -1 if `text` falls short of it."""
        sent, now = self._sent.replace(" ", ""), text.replace(" ", "")
        if not now.startswith(sent):
            if sent.startswith(now):
                return -1
            raise MalformedOutput("it changed text that it had already sent")
        end, new_characters = len(text), len(now) - len(sent)
        while new_characters or text[end - 1 : end] == " ":
            end -= 1
            new_characters -= text[end] != " "
        spaces_sent = len(self._sent) - len(self._sent.rstrip(" "))
        return end + min(spaces_sent, len(text[end:]) - len(text[end:].lstrip(" ")))
