"""A pytest plugin for 0.1.0's tests: the internal modules that they import, under the names that those had then."""

import importlib
import sys

MOVED = {
    "llm_server.queue.keys": "llm_server.queue.redis_keys",
    "llm_server.records.keys": "llm_server.records.redis_keys",
    "llm_server.records.terms": "llm_server.records.validation",
    "llm_server.backends.native": "llm_server.backends.translating.native",
    "llm_server.wire.fastchat.conversation": "llm_server.backends.fastchat.templates",
}

for old, new in MOVED.items():
    sys.modules[old] = importlib.import_module(new)
