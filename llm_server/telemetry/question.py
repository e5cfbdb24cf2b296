"""What the admin may ask the planner. The command and the admin's API both read it from text."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llm_server.protocol.errors import bad_field

MOST_ENGINES, MOST_SCENARIOS = 64, 8
LONGEST_WAIT, MOST_DAYS = 3600, 366
LONGEST_MODEL = 256


class Question(NamedTuple):
    engines: Sequence[int] = ()  # by default one fewer than now, as many, and one more
    wait: float = 10  # for a first token
    days: float = 7
    model: str | None = None  # by default, the pool whose requests took longest in all


def read_question(texts: Mapping[str, str | None], prefix: str = "") -> Question:
    """An empty text stands for the default. Raises ApiError, which names the field with `prefix` before it."""
    given = {name: text.strip() for name, text in texts.items() if text and text.strip()}

    def number(name: str, default: float, most: int) -> float:
        text = given.get(name, str(default))
        if not (re.fullmatch(r"\d{0,9}\.?\d{1,9}", text, re.ASCII) and 0 < float(text) <= most):
            raise bad_field(prefix + name, f"must be a number above 0, and {most} at most")
        return float(text)

    words = given.get("engines", "").replace(",", " ").split()
    if len(words) > MOST_SCENARIOS or not set(words) <= {str(count + 1) for count in range(MOST_ENGINES)}:
        raise bad_field(
            prefix + "engines", f"must be up to {MOST_SCENARIOS} numbers from 1 to {MOST_ENGINES}, such as 2,4"
        )
    model, default = given.get("model"), Question()
    if model and (len(model) > LONGEST_MODEL or not model.isprintable()):
        raise bad_field(prefix + "model", "must be a model's name")
    engines = tuple(dict.fromkeys(map(int, words)))
    return Question(engines, number("wait", default.wait, LONGEST_WAIT), number("days", default.days, MOST_DAYS), model)
