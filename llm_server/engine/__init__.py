"""The bundled model server. docs/bundled-engine.md describes the names exported here."""

from llm_server.engine.async_engine import AsyncEngine
from llm_server.engine.core import Engine
from llm_server.engine.errors import EngineError, InvalidRequest
from llm_server.engine.jobs import Output
from llm_server.engine.options import EngineOptions
from llm_server.engine.sampling import Sampling

__all__ = ["AsyncEngine", "Engine", "EngineError", "EngineOptions", "InvalidRequest", "Output", "Sampling"]
