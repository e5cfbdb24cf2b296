"""What the scheduler learns about one engine's cache: prompts' true sizes, how fast they are read, and what is kept."""

from collections import deque

from llm_server.runtime.recent import put_latest
from llm_server.scheduler.backends import CacheCounts

GUESSED_SECONDS_PER_TOKEN = 1e-4
READINGS = 15
MOST_ACCOUNTS = 4096
TELLING_TOKENS = 2048  # a shorter prompt is mostly template, and counts for less
LEAST_REACH, MOST_REACH = 0.25, 64  # times what the engine states


class Calibration:
    def __init__(self) -> None:
        self.seconds_per_token = GUESSED_SECONDS_PER_TOKEN  # to read a long prompt
        self.reach_factor = 1.0  # what the engine's hits say of its stated size
        self.is_trusted = True  # False while holding room would gain nothing
        self.hit_rate: float | None = None  # by the engine's counters, at the last comparison
        self._corrections: dict[str, float] = {}  # by account, so that nobody's text resizes another's
        self._readings: deque[float] = deque(maxlen=READINGS)
        self._counts: CacheCounts | None = None  # at the last comparison
        self._sent = self._expected = 0.0  # since then

    def correction(self, account: str) -> float:
        """True tokens over the front's estimate."""
        return self._corrections.get(account, 1)

    def note_size(self, account: str, tokens: int, estimate: int) -> float:
        """Returns this prompt's own correction."""
        own, usual = min(max(tokens / estimate, 0.25), 4), self.correction(account)
        blended = usual + (own - usual) * 0.3 * min(1, tokens / TELLING_TOKENS)
        put_latest(self._corrections, account, blended, MOST_ACCOUNTS)
        return own

    def note_reading(self, tokens: float, seconds: float) -> None:
        """One of the faster readings stands, since a prompt may wait behind another inside the engine."""
        self._readings.append(seconds / tokens)
        self.seconds_per_token = sorted(self._readings)[(len(self._readings) - 1) // 4]

    def expect(self, tokens: float, cached_share: float) -> None:
        self._sent += tokens
        self._expected += tokens * cached_share

    def has_restarted(self, counts: CacheCounts) -> bool:
        return self._counts is not None and counts.asked < self._counts.asked

    def compare(self, counts: CacheCounts, enough_tokens: float) -> None:
        """Moves the reach towards what the engine's own counters show, once it has been sent enough."""
        if self._counts is not None and not self.has_restarted(counts):
            asked, found, sent = counts.asked - self._counts.asked, counts.found - self._counts.found, self._sent
            if min(asked, sent) < enough_tokens:
                return
            self.hit_rate = found / asked
            # The counters lag, and may include other callers, so they give a range.
            self._adapt(self._expected / sent, (found - max(0, asked - sent)) / sent, found / min(asked, sent))
        self._counts, self._sent, self._expected = counts, 0, 0

    def _adapt(self, expected: float, least_found: float, most_found: float) -> None:
        """Too few hits come from outside traffic, a hybrid model or data-parallel ranks, too many from offloading."""
        factor, is_short = self.reach_factor, most_found < 0.8 * expected - 0.05
        if not self.is_trusted:
            self.is_trusted = not is_short and expected > 0.3
        elif is_short and (factor == LEAST_REACH or not most_found):
            self.is_trusted, factor = False, 1
        elif is_short:
            factor *= 0.6 if most_found < expected / 2 else 0.85
        elif least_found > expected + 0.3 * (1 - expected) + 0.02:
            factor *= 1.25
        elif factor < 1:
            factor = min(1, factor * 1.02)
        self.reach_factor = min(max(factor, LEAST_REACH), MOST_REACH)
