"""Several clients that are in the middle of their replies when something fails."""

from tests.failures.listeners import DIALECTS, listen
from tests.failures.stories import Story
from tests.support.waiting import wait_until


class Audience:
    """One stream for each client, in the dialects in turn."""

    def __init__(self, background, url, count=6, **options):
        self.stories = [Story() for _ in range(count)]
        self._words = [0] * count
        self._futures = [
            background(listen, url, story, DIALECTS[index % len(DIALECTS)], on_text=self._counter(index), **options)
            for index, story in enumerate(self.stories)
        ]

    def _counter(self, index):
        return lambda heard: self._words.__setitem__(index, len(heard.text.split()))

    def wait_for_words(self, words=5, clients=None):
        wanted = clients or len(self.stories)
        wait_until(lambda: sum(count >= words for count in self._words) >= wanted, f"{words} words to arrive", 40)
        return self

    def results(self):
        return [future.result() for future in self._futures]

    def assert_whole(self):
        flaws = [heard.flaws(story) for heard, story in zip(self.results(), self.stories, strict=True)]
        assert flaws == [{}] * len(flaws)
