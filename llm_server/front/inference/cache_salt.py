"""Which prefix cache a request may use."""

from llm_server.front.auth.caller import Caller
from llm_server.protocol.request import Request
from llm_server.records.owners import opaque_id
from llm_server.settings.model import Settings


def take_cache_salt(request: Request, caller: Caller, settings: Settings) -> str:
    """Empty where all share one cache. A client's own salt can divide its cache, but never lead into another's."""
    if not settings.separate_caches or request.endpoint.reply == "opaque":
        return ""
    whose = caller.principal.group if caller.shares_cache else caller.principal.person
    return opaque_id(whose, request.body.pop("cache_salt", None))
