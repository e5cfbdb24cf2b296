"""What a job costs its client's fair share."""

from llm_server.protocol.usage import Usage

GENERATED_TOKEN_COST = 2
CACHED_TOKEN_COST = 0.1
BACKGROUND_PRIORITY = -101  # as the scripts rank background work


def cost(usage: Usage) -> float:
    return usage.prompt - usage.cached * (1 - CACHED_TOKEN_COST) + usage.generated * GENERATED_TOKEN_COST
