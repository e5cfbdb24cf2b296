"""The counts and sizes that one request may have, each far above what agents send.

Without them a body of a few megabytes could take seconds, or gigabytes, to read.
docs/reference/request-limits.md lists them.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence, Sized

from llm_server.protocol.errors import ApiError, bad_field

MAX_DEPTH = 100
MAX_CONTAINERS = 100_000  # JSON objects and lists
MAX_STRINGS = 300_000  # with the names of fields. A logit_bias may name a whole vocabulary
MAX_VALUES = 1_100_000  # a context of a million tokens, as ids
MAX_ESCAPES = 3_000_000  # a context of a million tokens in Chinese, sent as ASCII
MAX_SURROGATES = 300_000  # halves of escaped emoji. One that stands alone is very slow to encode
MAX_FIELDS = 1000  # at the top of a body
MAX_MESSAGES = 10_000
MAX_PARTS = 50_000  # of all messages together
MAX_TOOLS = 4000
MAX_NAME = 256  # of a model, which every event repeats, or a namespace, which each of its tools does
MAX_STOPS = 1000
MAX_BANS = 50_000  # and biases, in the dialects whose entries are read one by one
MAX_SEQUENCES = 16
MAX_INPUTS = 2048  # texts to embed, or documents to rank
MAX_RANK_FIELDS = 64
MAX_QUERY_CHARACTERS = 32_000_000  # an engine reads the query once for each document
MAX_PROMPT_LOGPROBS = 1_000_000  # tokens, times the alternatives for each
MAX_COUNTED_BYTES = 4 * 2**20  # of text whose token ids are asked for

_SURROGATES = (re.compile(rb"\\u[dD][89a-fA-F]"), re.compile(rb"\xed[\xa0-\xbf]"))  # apart, they are found faster
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[{",'))


def check_count(field: str, entries: Sized | int, most: int, what: str = "entries") -> None:
    if (entries if isinstance(entries, int) else len(entries)) > most:
        raise bad_field(field, f"may have at most {most:,} {what}")


def check_escapes(text: bytes) -> None:
    """Escapes take many times longer to read and write than other text."""
    if len(text) <= 3 * MAX_SURROGATES:
        return
    if text.count(b"\\") > MAX_ESCAPES:
        raise ApiError(413, f"The request may have at most {MAX_ESCAPES:,} backslashes.", "too_large")
    found = itertools.chain.from_iterable(form.finditer(text) for form in _SURROGATES)
    if next(itertools.islice(found, MAX_SURROGATES, None), None):
        raise ApiError(413, f"The request may have at most {MAX_SURROGATES:,} escaped surrogates.", "too_large")


def check_values(texts: Sequence[bytes], whose: str) -> None:
    """Refuses JSON texts that together would take too long to parse, without parsing them."""
    if sum(map(len, texts)) > 2 * MAX_CONTAINERS and _excess(texts) and (excess := _excess(map(_outline, texts))):
        raise ApiError(413, f"{whose} holds too many JSON values: the most is {excess}.", "too_large")


def _excess(texts: Iterable[bytes]) -> str | None:
    """The limit that they are over, going by their punctuation."""
    marks = b"".join(text.translate(None, _NOT_PUNCTUATION) for text in texts)
    if marks.count(b"[") + marks.count(b"{") > MAX_CONTAINERS:
        return f"{MAX_CONTAINERS:,} objects and lists"
    if marks.count(b'"') > 2 * MAX_STRINGS:
        return f"{MAX_STRINGS:,} strings"
    return f"{MAX_VALUES:,} values" if marks.count(b",") > MAX_VALUES else None


def _outline(text: bytes) -> bytes:
    """With its strings emptied, since the punctuation of a quoted file costs nothing."""
    if not json.detect_encoding(text).startswith("utf-8"):  # in UTF-16, half of a letter may look like a quote
        return text
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    return b'""'.join(marks.split(b'"')[::2]) if marks.count(b'"') <= 2 * MAX_STRINGS else marks
