"""What a job costs its client's fair share, and how a retry ranks."""

from llm_server.protocol.usage import Usage

GENERATED_TOKEN_COST = 2
CACHED_TOKEN_COST = 0.1
# Added to the priority of a job that has had its turn, and once more if its client is in the middle of a reply.
RETRY_PRIORITY = 1000


def own_priority(queued_priority: int) -> int:
    return queued_priority - round(queued_priority / RETRY_PRIORITY) * RETRY_PRIORITY


def cost(usage: Usage) -> float:
    return usage.prompt - usage.cached * (1 - CACHED_TOKEN_COST) + usage.generated * GENERATED_TOKEN_COST
