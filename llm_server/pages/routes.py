"""The two pages. They are plain files that hold no data; their scripts fetch it."""

from flask import Blueprint, Response, redirect
from werkzeug.wrappers import Response as AnyResponse

from llm_server.server.guards import public

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

routes = public(Blueprint("pages", __name__, static_folder="static", static_url_path="/static"))


@routes.after_request
def confine(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Referrer-Policy"] = "same-origin"
    return response


@routes.get("/")
def home() -> Response:
    return routes.send_static_file("home.html")


@routes.get("/admin")
def admin() -> Response:
    return routes.send_static_file("admin.html")


@routes.get("/admin/")
def admin_with_slash() -> AnyResponse:
    return redirect("../admin")  # the page's links are relative
