"""What every route of the admin's API has in common."""

from flask import Blueprint

from llm_server.server.guards import guarded_by, require_admin
from llm_server.server.responses import forbid_caching


def admin_blueprint(name: str) -> Blueprint:
    """For routes under /admin/api, which need the admin and are never cached."""
    blueprint = guarded_by(require_admin)(Blueprint(name, __name__, url_prefix="/admin/api"))
    blueprint.after_request(forbid_caching)
    return blueprint
