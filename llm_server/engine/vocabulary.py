"""Text to tokens and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from llm_server.engine.errors import EngineError, InvalidRequest

UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# Enough of the prompt to settle whether the reply's first token starts with a space.
DECODING_CONTEXT = 8


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = _load(folder / "tokenizer.json")
        except Exception as error:  # tokenizers before 1.0 raises a bare Exception
            raise EngineError(f"{folder / 'tokenizer.json'} is not a usable tokenizer: {error}") from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("The text holds half of a surrogate pair. Send valid Unicode.") from None
        # Unlike encode, encode_batch lets other threads run.
        return list(self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found


def _load(path: Path) -> Any:
    """Without padding or truncation. Both generations of the library work, since transformers needs the older."""
    tokenizer: Any = Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class ReplyDecoder:
    """Decodes a reply token by token, and holds back a character until it is whole."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._restart_after(list(prompt[-DECODING_CONTEXT:]))
        if self._decode().endswith(UNFINISHED_CHARACTER):
            self._restart_after([])

    def feed(self, token: int) -> str:
        self._recent.append(token)
        text = self._decode()
        new_text = text.rstrip(UNFINISHED_CHARACTER)[self._sent :]
        self._sent += len(new_text)
        if new_text and self._sent == len(text):
            self._restart_after(self._recent)
        return new_text

    def _restart_after(self, context: list[int]) -> None:
        """A token's text depends on the tokens just before it, so those are decoded with it, but not sent."""
        self._context = context
        self._recent: list[int] = []
        self._sent = len(self._decode())

    def _decode(self) -> str:
        return self._vocabulary.decode(self._context + self._recent, self._skip_special_tokens)
