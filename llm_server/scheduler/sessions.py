"""Sessions: long conversations, recognised by how their prompts begin. No header is read, so none can gain anything."""

import math
from collections.abc import Sequence

from llm_server.protocol.principal import Path
from llm_server.runtime.recent import put_latest

MOST_SESSIONS = 1024  # that are remembered, the latest to have had a turn
MOST_UNANSWERED = 4  # beyond that, a client uses tool calls only to get structured output


class Session:
    """A session as of one turn. Its next turn makes a new one, so a ledger can keep what an engine still has."""

    __slots__ = (
        *("admitted", "backend", "bytes", "calls_tool", "correction", "held_until", "idle_since"),
        *("kept_bytes", "live_until", "mark", "opening", "opening_bytes", "path", "prefixes", "previous", "priority"),
        *("skips_tools", "tokens", "weight"),
    )

    def __init__(self, path: Path, priority: int, weight: float, prefixes: Sequence[tuple[str, int]]) -> None:
        """One without `prefixes` takes room like any other, but can never be recognised again."""
        self.path, self.priority, self.weight, self.prefixes = path, priority, weight, prefixes
        self.bytes = prefixes[-1][1] if prefixes else 1
        self.opening, self.opening_bytes = "", 0  # a prefix that other sessions may have too
        self.previous: Session | None = None  # its last turn, until this one starts
        self.kept_bytes = 0  # of that turn's prompt
        self.correction: float | None = None  # its true tokens over the front's estimate, once an engine has said
        self.skips_tools = False  # it came back quickly without a tool call, as an agent does that parses plain text
        # Once it has started
        self.backend = ""
        self.tokens = 0.0  # with its reply
        self.admitted = 0.0  # when it last came into the cache
        self.idle_since = math.inf
        self.calls_tool = False
        self.held_until = self.live_until = 0.0  # its room is kept from other sessions, and from batches
        self.mark = 0.0  # what short prompts had added to its cache when it became idle

    @property
    def is_at_work(self) -> bool:
        """Unlike a prompt that has come only once."""
        return self.calls_tool or self.kept_bytes > 0

    @property
    def awaits_slot(self) -> bool:
        """Its next turn is here, so it is held for as long as that takes."""
        return self.held_until == math.inf

    def share_of(self, size: int) -> float:
        return size / self.bytes

    def let_go(self) -> None:
        self.held_until = self.live_until = 0


class Sessions:
    def __init__(self) -> None:
        self._by_prefix: dict[str, Session] = {}  # the latest to have had it
        self._by_age: dict[Session, None] = {}
        self._unanswered: dict[Path, int] = {}  # first turns that called a tool, since a session of theirs came back

    def recognise(self, session: Session, opening_bytes: int, arrived: float) -> None:
        """Links a turn to the one before it, if there is one. `opening_bytes` are its tools and system messages.

        A history that was edited near its end goes on. A sub-agent, a fork or a compacted history begins anew.
        """
        prefixes = session.prefixes[::-1]
        longest = next((prefix for prefix in prefixes if prefix[0] in self._by_prefix), None)
        if longest and _goes_on(other := self._by_prefix[longest[0]], session, longest[1]):
            session.previous, session.kept_bytes = other, longest[1]
            session.opening, session.opening_bytes = other.opening, other.opening_bytes
            session.correction = other.correction
            self._unanswered.pop(session.path, None)
            session.skips_tools = other.skips_tools if other.calls_tool else arrived < other.live_until
        else:
            common = max(longest[1] if longest else 0, opening_bytes)
            session.opening, session.opening_bytes = next((each for each in prefixes if each[1] <= common), ("", 0))

    def is_expected_back(self, session: Session) -> bool:
        """Whether a session's next turn should come soon. Call it once, when a turn has ended."""
        if session.kept_bytes or not session.calls_tool:
            return session.calls_tool or session.skips_tools
        count = self._unanswered.get(session.path, 0) + 1
        put_latest(self._unanswered, session.path, count, MOST_SESSIONS)
        return count <= MOST_UNANSWERED

    def remember(self, session: Session) -> None:
        """Call it when its turn starts."""
        if session.previous:
            session.previous.let_go()
            self._forget(session.previous)
            session.previous = None
        self._by_age[session] = None
        self._by_prefix.update((digest, session) for digest, _ in session.prefixes)
        if len(self._by_age) > MOST_SESSIONS:
            self._forget(next(iter(self._by_age)))

    def _forget(self, session: Session) -> None:
        self._by_age.pop(session, None)
        for digest, _ in session.prefixes:
            if self._by_prefix.get(digest) is session:
                del self._by_prefix[digest]
        session.prefixes = ()


def _goes_on(earlier: Session, turn: Session, common_bytes: int) -> bool:
    """Whether a turn has most of what is the earlier one's own. Nobody can take over another's session."""
    has_most = 2 * common_bytes >= earlier.opening_bytes + earlier.bytes and common_bytes > earlier.opening_bytes
    return has_most and earlier.path == turn.path and earlier.idle_since < math.inf
