"""Puts a workload's results in their place in docs/performance.md and its chart."""

import fcntl
import re

from bench import chart
from tests.support.installs import REPOSITORY

PAGE = REPOSITORY / "docs/performance.md"
PLACE = re.compile(r"<!-- workload: (\S+) -->\n.*?<!-- /workload -->", re.DOTALL)


def publish(run, section, page=PAGE):
    """Replace one workload's table and panel, if the page has them. Other processes may be at work on others."""
    name, drawing = run.workload.name, page.with_suffix(".svg")
    with page.open(encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        text = file.read()
        names = PLACE.findall(text)
        if name not in names:
            return
        filled = f"<!-- workload: {name} -->\n{section}\n\n<!-- /workload -->"
        page.write_text(PLACE.sub(lambda place: filled if place[1] == name else place[0], text), encoding="utf-8")
        if run.workload.charted:
            old = drawing.read_text(encoding="utf-8") if drawing.exists() else ""
            drawing.write_text(chart.with_panels(old, {name: chart.panel(run)}, names), encoding="utf-8")
