"""One SVG with a panel of bars for each charted workload. A panel is one line, so that a run can replace its own."""

import re
from statistics import median
from xml.sax.saxutils import escape

from bench.report import number
from bench.workloads.base import OURS

PANEL_WIDTH, PANEL_HEIGHT, COLUMNS = 420, 170, 2
LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 120, 225, 21
PANEL = re.compile(r'<g id="([^"]+)" transform="[^"]*">(.*)</g>')
# The chart brings its own background, since a page's theme need not be the one that the image is told of.
STYLE = (
    "svg{font:13px system-ui,sans-serif}text{fill:#1f2328}.page{fill:#fff}.peer{fill:#8c959f}.ours{fill:#0969da}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.page{fill:#0d1117}.ours{fill:#4493f8}}"
)


def panel(run):
    figure = run.workload.charted
    samples = {target: run.results.samples.get(target.name, {}).get(figure) for target in run.targets}
    values = {target: median(found) for target, found in samples.items() if found}
    largest = max((value for value in values.values() if value != float("inf")), default=0) or 1
    parts = [f'<text y="14" font-weight="600">{escape(run.workload.title)}</text><text y="32">{escape(figure)}</text>']
    for row, (target, value) in enumerate(values.items()):
        top, width = 43 + row * ROW_HEIGHT, max(1, round(min(value / largest, 1) * BAR_WIDTH))
        kind = "ours" if target.name == OURS else "peer"
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 12}" text-anchor="end">{escape(target.title)}</text>',
            f'<rect class="{kind}" x="{LABEL_WIDTH}" y="{top}" width="{width}" height="15"/>',
            f'<text x="{LABEL_WIDTH + width + 6}" y="{top + 12}">{number(value)}</text>',
        ]
    return "".join(parts)


def with_panels(old_chart, panels, order):
    """The chart with these {name: panel} replaced or added, and its other panels kept."""
    merged = dict(PANEL.findall(old_chart)) | panels
    names = [name for name in order if name in merged]
    width, height = COLUMNS * PANEL_WIDTH + 16, -(-len(names) // COLUMNS) * PANEL_HEIGHT + 16
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f"<title>llm-server beside its peers</title><style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%" rx="6"/>',
    ]
    for index, name in enumerate(names):
        row, column = divmod(index, COLUMNS)
        place = f"translate({16 + column * PANEL_WIDTH} {16 + row * PANEL_HEIGHT})"
        lines.append(f'<g id="{name}" transform="{place}">{merged[name]}</g>')
    return "\n".join([*lines, "</svg>\n"])
