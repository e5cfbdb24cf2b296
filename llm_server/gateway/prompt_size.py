"""What can be said about a prompt without a tokenizer: its rough size, and hashes of its prefixes."""

import hashlib
import string
from typing import Any, NamedTuple

from llm_server.protocol import jsonio
from llm_server.protocol.request import Request
from llm_server.protocol.request_fields import document_texts

BYTES_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4
TOKENS_PER_MEDIA_PART = 500
MOST_BYTES_TO_SPLIT = 2**20  # into words, which take 20 times the memory
SHORTEST_PREFIX = 256  # bytes; anything shorter is cheaper to compute again than to route
RECENT_MESSAGES = 12
OFFSETS_PER_OCTAVE, FINE_OCTAVES = 4, 4
# Tokens for a byte of each class. Any other, such as punctuation or a part of a Chinese character, makes half a token.
_TOKENS_PER_BYTE = (
    (string.ascii_lowercase + string.whitespace, 0.25),
    (string.ascii_uppercase, 0.75),
    (string.digits, 1),
)


class Prompt(NamedTuple):
    blocks: list[bytes]  # one per message or prompt, in the order in which the engine reads them
    extra_tokens: int  # token ids, media, the template, and reasoning, which some templates drop
    known_tokens: int  # token ids alone
    first_own_block: int  # blocks before this one may be everybody's: tools and system prompts
    has_tools: bool = False  # in the first block. Some templates ignore them
    ends_unseen: bool = False  # in media or a suffix, which no block holds

    @property
    def estimated_tokens(self) -> int:
        return max(1, sum(map(len, self.blocks)) // BYTES_PER_TOKEN + self.extra_tokens)

    @property
    def opening_bytes(self) -> int:
        return sum(map(len, self.blocks[: self.first_own_block]))

    def likely_tokens(self) -> int:
        """Closer than `estimated_tokens` for numbers, code and other scripts, at the cost of a pass over the text."""
        tokens, rest = 0.0, b"".join(self.blocks)
        for characters, each in _TOKENS_PER_BYTE:
            size, rest = len(rest), rest.translate(None, characters.encode())
            tokens += (size - len(rest)) * each
        return int(tokens + len(rest) / 2) + self.extra_tokens

    def fewest_tokens(self) -> int:
        """A floor that any real tokenizer reaches: a token per word, and per ten bytes that are not spaces."""
        blocks = self.blocks[self.has_tools :]
        words = len(b" ".join(blocks)[:MOST_BYTES_TO_SPLIT].split())
        letters = sum(len(block.translate(None, b" \t\r\n\v\f")) for block in blocks)
        return max(words, letters // 10) + self.known_tokens


def read_prompt(request: Request) -> Prompt:
    body = request.body
    if request.endpoint.reply == "opaque":
        return Prompt([], 0, 0, 0)
    if request.kind == "rerank":  # the engine reads the query once for each document
        queries = len(_utf8(body["query"])) // BYTES_PER_TOKEN * request.prompts
        return Prompt(list(map(_utf8, document_texts(body))), queries, 0, 0)
    if not body.get("messages"):
        given: Any = body.get("input" if request.kind == "embedding" else "prompt")
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        ids = sum(len(prompt) for prompt in prompts if isinstance(prompt, list))
        blocks = [_utf8(prompt) for prompt in prompts if isinstance(prompt, str)]
        if request.kind == "completion" and body.get("suffix"):
            # llama.cpp cuts these to what fits, so they are no part of the fewest tokens.
            around = [body["suffix"], *(chunk["text"] for chunk in body.get("input_extra") or ())]
            extra = ids + sum(len(_utf8(text)) for text in around) // BYTES_PER_TOKEN
            return Prompt(blocks, extra, ids, 0, ends_unseen=True)
        return Prompt(blocks, ids, ids, 0)
    blocks = [jsonio.dumps(body["tools"])] if body.get("tools") else []
    extra, media, first_own = 0, 0, None
    for message in body["messages"]:
        if first_own is None and message["role"] == "user":
            first_own = len(blocks)
        content, media = message.get("content") or "", 0
        if not isinstance(content, str):
            texts = [part if isinstance(part, str) else part.get("text") for part in content]
            media = sum(not isinstance(text, str) for text in texts)
            extra += TOKENS_PER_MEDIA_PART * media
            content = "\n".join(text for text in texts if isinstance(text, str))
        calls = message.get("tool_calls")
        blocks.append(_utf8(content) + jsonio.dumps(calls) if calls else _utf8(content))
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        extra += TOKENS_PER_MESSAGE + (len(reasoning) // BYTES_PER_TOKEN if isinstance(reasoning, str) else 0)
    return Prompt(blocks, extra, 0, first_own or 0, bool(body.get("tools")), ends_unseen=bool(media))


def prefix_hashes(request: Request, prompt: Prompt, model: str) -> list[tuple[str, int]]:
    """Chained hashes of a few dozen prefixes at most, shortest first, each with its length in bytes."""
    size = sum(map(len, prompt.blocks))
    if size < SHORTEST_PREFIX or not request.endpoint.generates_text or request.prompts > 1:
        return []
    text = memoryview(b"".join(prompt.blocks))
    chain, done, hashes = hashlib.sha256(_utf8(model)), 0, []
    near_the_end = _message_ends(prompt) if request.kind == "chat" else _aligned_ends(size)
    for end in sorted(near_the_end | _geometric_ends(size)):
        if end >= SHORTEST_PREFIX:
            chain.update(text[done:end])
            hashes.append((chain.hexdigest()[:16], end))
            done = end
    return hashes


def _geometric_ends(size: int) -> set[int]:
    """Offsets that any prompt with the same start shares, wherever its messages end. The last octaves have more."""
    octaves = range(SHORTEST_PREFIX.bit_length() - 1, size.bit_length())
    steps = (
        octave + step / OFFSETS_PER_OCTAVE for octave in octaves[-FINE_OCTAVES:] for step in range(OFFSETS_PER_OCTAVE)
    )
    return {end for exponent in (*octaves, *steps) if (end := int(2**exponent)) <= size}


def _message_ends(prompt: Prompt) -> set[int]:
    ends, end = [], 0
    for block in prompt.blocks:
        end += len(block)
        ends.append(end)
    own = ends[prompt.first_own_block :]
    step = 2 ** max(0, end.bit_length() - 8) if 2 * len(prompt.blocks[-1]) > end else 0  # a document and a question
    before_question = ((end // step - back) * step for back in (0, 1, 2, 4) if step)
    return {prompt.opening_bytes, *own[:1], *own[-RECENT_MESSAGES:], *before_question}


def _aligned_ends(size: int) -> set[int]:
    """Near the end, on offsets that a longer version of the text will use too."""
    return {size, *((size // step - back) * step for step in (32, 256) for back in range(8))}


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "replace")
