"""`/api/markdown`: parses a reply for the chat page. The answer is a tree, so the page never handles HTML."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gevent
from flask import Blueprint, Response
from gevent.lock import Semaphore

from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_object, required
from llm_server.protocol.jsonio import Json
from llm_server.server.context import current_context
from llm_server.server.responses import forbid_caching, json_response

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

MOST_CHARACTERS = 32_000
MOST_BYTES = 6 * MOST_CHARACTERS + 100  # with every character escaped
MOST_AT_ONCE, MOST_AT_ONCE_PER_CLIENT = 64, 4
MOST_CPU_SECONDS = 0.3
SLICE_SECONDS = 0.002
REST_PER_SECOND = 3  # so all parsing together takes a quarter of the process at most
DEEPEST = 20


class Turns:
    """Parsing runs in short slices, one text at a time, with a rest after each. Other people's tokens flow between."""

    def __init__(self) -> None:
        self._turn = Semaphore()
        self._open: Counter[str] = Counter()
        self._began = 0.0

    @contextlib.contextmanager
    def take(self, client: str) -> Iterator[Json]:
        """Yields the parser's `env`, which `pause_if_due` needs."""
        if self._open[client] >= MOST_AT_ONCE_PER_CLIENT or self._open.total() >= MOST_AT_ONCE:
            raise ApiError(429, "Too many texts are being formatted.", "too_many_requests", retry_after=1)
        self._open[client] += 1
        try:
            self._begin_slice()
            try:
                yield {"turns": self, "spent": 0.0}
            finally:
                self._end_slice()
        finally:
            self._open -= Counter([client])

    def pause_if_due(self, env: Json) -> None:
        if (spent := time.thread_time() - self._began) < SLICE_SECONDS:
            return
        env["spent"] += spent
        if env["spent"] > MOST_CPU_SECONDS:
            raise ApiError(422, "This text takes too long to format.", "too_complex")
        self._end_slice()
        self._begin_slice()

    def _begin_slice(self) -> None:
        self._turn.acquire()
        self._began = time.thread_time()

    def _end_slice(self) -> None:
        gevent.spawn_later((time.thread_time() - self._began) * REST_PER_SECOND, self._turn.release)


def routes() -> Blueprint:
    blueprint, turns = Blueprint("markdown", __name__), Turns()
    blueprint.after_request(forbid_caching)

    @blueprint.post("/api/markdown")
    def parse() -> Response:
        context = current_context()
        context.is_traffic = False
        too_long = ApiError(413, f"The text is over {MOST_CHARACTERS} characters.", "too_large")
        try:
            text = required(parse_object(context.read_body(context.caller, MOST_BYTES)), "text", str)
        except ApiError as error:
            raise too_long if error.status == 413 else error from None
        if len(text) > MOST_CHARACTERS:
            raise too_long
        parser = _parser()
        with turns.take(context.caller.id) as env:
            return json_response({"blocks": _tree(parser.parse(text, env), env)})

    return blueprint


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # only a server whose chat page is used pays for it

    def pause(state: Any, *_: object) -> bool:
        state.env["turns"].pause_if_due(state.env)
        return False

    parser = MarkdownIt("js-default", {"maxNesting": DEEPEST})  # CommonMark with tables; HTML stays text
    parser.block.ruler.before("table", "pause", pause, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    parser.inline.ruler.before("text", "pause", pause)
    return parser


def _tree(tokens: "list[Token]", env: Json) -> list[Json | str]:
    """Text is a string. Anything else has a `tag` and `children`, and a block at the top has its first `line`."""
    open_lists: list[list[Json | str]] = [[]]
    too_deep = 0
    for token in tokens:
        env["turns"].pause_if_due(env)
        siblings = open_lists[-1]
        if token.hidden:  # a paragraph in a tight list
            continue
        if token.nesting and (too_deep or (token.nesting > 0 and len(open_lists) > DEEPEST)):  # emphasis has no limit
            too_deep += token.nesting
        elif token.nesting < 0:
            open_lists.pop()
        elif token.type == "inline":
            siblings += _tree(token.children or [], env)
        elif not token.tag:
            siblings.append(token.content)
        else:
            node: Json = {"tag": token.tag, "children": [token.content] if token.content else [], **token.attrs}
            if token.type in ("fence", "code_block"):
                node |= {"tag": "pre", "language": token.info.strip().partition(" ")[0]}
            if token.map and len(open_lists) == 1:
                node["line"] = token.map[0]
            siblings.append(node)
            if token.nesting:
                open_lists.append(node["children"])
    return open_lists[0]
