"""What every route of the admin's API has in common."""

from flask import Blueprint, request

from llm_server.accounts.records.validation import refuse_unknown
from llm_server.protocol.fields import parse_object
from llm_server.protocol.jsonio import Json
from llm_server.server.context import current_context
from llm_server.server.guards import guarded_by, require_admin
from llm_server.server.responses import forbid_caching

SMALL_BODY_BYTES = 2**16


def admin_blueprint(name: str) -> Blueprint:
    """For routes under /admin/api, which need the admin and are never cached."""
    blueprint = guarded_by(require_admin)(Blueprint(name, __name__, url_prefix="/admin/api"))
    blueprint.after_request(forbid_caching)
    return blueprint


def read_query(*known: str) -> dict[str, str]:
    """The parameters that have a value, since a form sends its empty fields too."""
    asked = {name: text.strip() for name, text in request.args.items() if text.strip()}
    refuse_unknown(asked, *known)
    return asked


def read_fields(*known: str) -> Json:
    """A small body, which may be left out."""
    body = parse_object(current_context().read_body(None, SMALL_BODY_BYTES) or b"{}")
    refuse_unknown(body, *known)
    return body
