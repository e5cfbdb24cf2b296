class QueueUnavailable(Exception):
    """Redis cannot be reached, or this process has lost its lease."""


class QueueOutOfMemory(QueueUnavailable):
    """Redis refuses new work until running work has finished."""
