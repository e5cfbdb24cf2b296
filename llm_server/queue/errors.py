"""How a call to the queue can fail."""


class QueueUnavailable(Exception):
    """Redis cannot be reached, or this process has lost its lease."""


class QueueOutOfMemory(QueueUnavailable):
    """Redis refuses new work until running work has finished."""


class ScriptFailed(QueueUnavailable):
    """One Lua script raised an error. The connection and the lease are as good as before."""
