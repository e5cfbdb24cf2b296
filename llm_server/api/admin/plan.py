"""The admin's routes for the planner. They run `llm-server plan` as a child process, one at a time on the site."""

import contextlib
import os
import sys
import time

import gevent
from flask import Response
from gevent import subprocess

from llm_server.api.admin.common import admin_blueprint, read_fields
from llm_server.gateway.core import Gateway
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.queue import redis_keys
from llm_server.queue.connection import QueueUnavailable
from llm_server.server.context import current_context
from llm_server.server.responses import json_response
from llm_server.telemetry.question import Question, read_question

LEASE_SECONDS, RENEW_SECONDS = 10, 2
LONGEST_SECONDS = 1800  # it gets only the CPU that nothing else wants
KEPT_SECONDS = 7 * 86400

routes = admin_blueprint("plan")


@routes.get("/plan")
def show_plan() -> Response:
    running, latest = current_context().gateway.link.command("MGET", redis_keys.PLAN_LEASE, redis_keys.PLAN)
    return json_response({"running": bool(running), "latest": latest and jsonio.loads(latest)})


@routes.post("/plan")
def start_plan() -> Response:
    context, body = current_context(), read_fields(*Question._fields)
    texts = {name: text for name in Question._fields if (text := optional(body, name, str))}
    read_question(texts)
    if not context.gateway.link.command("SET", redis_keys.PLAN_LEASE, 1, "NX", "EX", LEASE_SECONDS):
        raise ApiError(409, "A plan is being made. Wait for it to finish.", "plan_running")
    gevent.spawn(_make, context.gateway, texts)
    return json_response({"running": True}, 202)


def _make(gateway: Gateway, texts: dict[str, str]) -> None:
    with contextlib.suppress(QueueUnavailable):
        result = _run(gateway, texts) | {"asked": texts, "time": time.time()}
        gateway.link.command("SET", redis_keys.PLAN, jsonio.dumps(result), "EX", KEPT_SECONDS)
        gateway.link.command("DEL", redis_keys.PLAN_LEASE)


def _run(gateway: Gateway, texts: dict[str, str]) -> Json:
    options = [f"--{name}={text}" for name, text in texts.items()]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "llm_server", "plan", "--json", *options],
        env={**os.environ, **gateway.settings.source.environment()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        reading = gevent.spawn(child.communicate)
        try:
            for _ in range(LONGEST_SECONDS // RENEW_SECONDS):
                if gevent.wait([reading], RENEW_SECONDS):
                    output, problem = reading.get()
                    if child.returncode:
                        return {"error": problem.decode(errors="replace").strip()[-2000:] or "The planner was stopped."}
                    return {"plan": jsonio.loads(output)}
                gateway.link.command("EXPIRE", redis_keys.PLAN_LEASE, LEASE_SECONDS)
        finally:
            child.kill()
            reading.join()
    return {
        "error": f"The plan took over {LONGEST_SECONDS // 60} minutes. Ask for fewer scenarios, or at a quieter time."
    }
