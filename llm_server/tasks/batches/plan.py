"""Checks a batch's input, and decides the order of its lines. Only their places in the file are kept in memory."""

import codecs
import functools
import hashlib
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json

MAX_LINES = 50_000
MAX_MODELS = 64
MAX_NAME = 256  # characters of a custom_id or a model
MAX_ERRORS = 100
_PREFIX_ENDS = tuple(2**power for power in range(7, 19))
_PROMPT_FIELDS = ("tools", "instructions", "messages", "prompt", "input")

Parse = Callable[[bytes], Json]


class Line(NamedTuple):
    custom_id: str
    body: Json


@dataclass
class Plan:
    """Where a batch's requests are, and their order. They are numbered from 0, without the file's blank lines."""

    offsets: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("Q"))
    by_model: "dict[str, array[int]]" = field(default_factory=dict)  # its requests, in the order to run them
    first_lines: dict[str, int] = field(default_factory=dict)  # a model's name, or "" -> the first line with it
    errors: list[Json] = field(default_factory=list)

    def add_error(self, error: ApiError, line: int | None) -> None:
        message = f"Line {line}: {error.message}" if line else error.message
        self.errors.append({"code": error.code, "message": message, "param": error.param, "line": line})


def requests_in(lines: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each line that is not blank."""
    for number, (offset, data) in enumerate(lines, 1):
        if data.removeprefix(codecs.BOM_UTF8).strip():
            yield number, offset, data


def full_path(url: str) -> str:
    """An endpoint as we spell it. Files for Azure and others leave out /v1, or either slash."""
    return "/v1/" + url.strip().strip("/").removeprefix("v1/")


def read_line(data: bytes, endpoint: str, parse: Parse = jsonio.loads_accepted) -> Line:
    """Parses one line, or raises ApiError. What is wrong with its body is left for its own result to say.

    A line that has not been accepted yet needs `parse_object`, which holds it to the limits.
    """
    try:
        given = parse(data.removeprefix(codecs.BOM_UTF8))
    except ApiError as error:
        problem = error.message.replace("The request body", "It").replace("line 1 column", "column")
        raise ApiError(400, f"{problem} Write one JSON object on each line.", "invalid_json_line") from None
    line = Line(required(given, "custom_id", str), required(given, "body", dict))
    for name, value in (("custom_id", line.custom_id), ("body.model", optional(line.body, "model", str, "body."))):
        if len(value or "") > MAX_NAME:
            raise bad_field(name, f"may have at most {MAX_NAME} characters")
    if (optional(given, "method", str) or "POST").upper() != "POST":
        raise bad_field("method", "must be POST")
    if full_path(optional(given, "url", str) or endpoint) != endpoint:
        raise ApiError(400, f"'url' must be {endpoint}, the batch's endpoint.", "mismatched_url", param="url")
    if line.body.get("stream"):
        raise bad_field("body.stream", "cannot be set in a batch. Leave it out")
    return line


def make_plan(
    lines: Iterable[tuple[int, bytes]], endpoint: str, longest: int, model_of: Callable[[str], str], parse: Parse
) -> Plan:
    plan, model_of = Plan(), functools.cache(model_of)
    seen: dict[bytes, int] = {}  # digest of a custom_id -> its line
    keys: list[bytes] = []
    for number, offset, data in requests_in(lines):
        if fatal := _reason_to_stop(data, len(keys), longest):
            plan.add_error(fatal, number)
            break
        try:
            line = read_line(data, endpoint, parse)
            digest = hashlib.blake2b(jsonio.dumps(line.custom_id), digest_size=12).digest()
            if (earlier := seen.setdefault(digest, number)) != number:
                message = f"Its custom_id is also that of line {earlier}. Give each line its own."
                raise ApiError(400, message, "duplicate_custom_id", param="custom_id")
            name = line.body.get("model") or ""
            if name not in plan.first_lines and len(plan.first_lines) == MAX_MODELS:
                raise bad_field("body.model", f"is one too many: a batch may name {MAX_MODELS} models")
        except ApiError as error:
            plan.add_error(error, number)
            if len(plan.errors) == MAX_ERRORS:
                break
            continue
        plan.first_lines.setdefault(name, number)
        plan.by_model.setdefault(model_of(name), array("I")).append(len(keys))
        plan.offsets.append(offset)
        plan.sizes.append(len(data))
        keys.append(_prefix_key(line.body))
    if not keys and not plan.errors:
        plan.add_error(ApiError(400, "The file holds no requests.", "empty_file"), None)
    plan.by_model = {model: array("I", sorted(each, key=keys.__getitem__)) for model, each in plan.by_model.items()}
    return plan


def _reason_to_stop(data: bytes, requests_so_far: int, longest: int) -> ApiError | None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ApiError(400, "The file is UTF-16. Save it as UTF-8.", "invalid_encoding")
    if not requests_so_far and data.removeprefix(codecs.BOM_UTF8).strip()[:2] in (b"[", b"[{", b"{"):
        return ApiError(400, "The file is JSON, not JSONL. Write one whole object on each line.", "invalid_json_line")
    if len(data) > longest:
        return ApiError(400, f"It is longer than {longest} bytes (limits.body_mb).", "too_large")
    if requests_so_far == MAX_LINES:
        return ApiError(400, f"A batch may hold {MAX_LINES:,} requests. Split the file.", "too_many_lines")
    return None


def _prefix_key(body: Json) -> bytes:
    """Sorting by this puts prompts that begin alike side by side, so that an engine still has their opening cached."""
    prompt = memoryview(jsonio.dumps([body.get(name) for name in _PROMPT_FIELDS]))
    return b"".join(zlib.crc32(prompt[:end]).to_bytes(4) for end in _PREFIX_ENDS if end < len(prompt))
