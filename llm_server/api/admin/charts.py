"""The admin's route for the charts of up to a month."""

import time

from flask import Response, request

from llm_server.accounts.records.charts import KEPT_HOURS, Series
from llm_server.accounts.records.validation import refuse_unknown
from llm_server.api.admin.blueprint import admin_blueprint
from llm_server.api.admin.overview import shown_bar
from llm_server.protocol.errors import bad_field
from llm_server.server.context import current_context
from llm_server.server.responses import json_response
from llm_server.telemetry.charts import read_bars

MOST_DAYS = KEPT_HOURS // 24

routes = admin_blueprint("charts")


@routes.get("/charts")
def show_charts() -> Response:
    asked = {name: text for name, text in request.args.items() if text}
    refuse_unknown(asked, "days", "model", "group")
    if (days := asked.get("days", "1")) not in map(str, range(1, MOST_DAYS + 1)):
        raise bad_field("days", f"must be a whole number from 1 to {MOST_DAYS}")
    series, now = Series(asked.get("model"), asked.get("group")), time.time()
    seconds, bars, seen = read_bars(current_context().gateway.records.store, int(days), series)
    return json_response(
        {
            "bar_seconds": seconds,
            "bars": [shown_bar(start, max(60, min(seconds, now - start)), counts) for start, counts in bars.items()],
            "models": sorted({each.model for each in seen if each.model}),
            "groups": sorted({each.group for each in seen if each.group}),
        }
    )
