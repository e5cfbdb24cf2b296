"""Picks the adapter for a backend."""

from llm_server.backends.base import Adapter
from llm_server.backends.openai import OpenAIAdapter
from llm_server.backends.transport import Transport
from llm_server.settings.model import Backend


def adapter_for(config: Backend, transport: Transport) -> Adapter:
    """May ask the engine what it is, and so raise what an adapter's methods raise."""
    return OpenAIAdapter(config, transport)
