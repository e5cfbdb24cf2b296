"""The rate limit, for calls that take no slot. A job is counted by the script that admits it."""

from llm_server.front import refusals
from llm_server.front.auth.caller import Caller
from llm_server.queue.front_client import FrontClient
from llm_server.settings.model import Settings


def count_against_rate(queue: FrontClient, caller: Caller, settings: Settings) -> None:
    """Raises ApiError if the caller is over its rate, or QueueUnavailable."""
    if caller.requests_per_minute is not None:
        verdict = queue.count_against_rate(caller.queue_id, caller.requests_per_minute)
        if not verdict.is_accepted:
            raise refusals.over_limit(verdict, caller, settings, 1)
