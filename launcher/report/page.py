"""Drawing report.html: tables, the timeline as boxes, and curves as SVG. It loads nothing."""

import html
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .. import kept_code
from ..diagnosis.explain import explain, history
from ..formatting import count_text, duration_text, money_text
from ..lines import printable
from ..plan import shell
from ..runs.cost import START_UP, goodput_text, receipt
from ..runs.record import TRAINING, RunRecord
from . import curves

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 460, 240, 52, 24, 14
_LEGEND = {
    "boot": "boot",
    "set-up": "set-up",
    "start-up": "start-up",
    "training": "training",
    "wasted": "lost work",
}
_MARKS = ("lost", "notice", "fault")  # The kinds of incident that the timeline shows.


def write(record: RunRecord, state: str) -> None:
    """Write a run's report. `state` is the one in which the run is about to end."""
    record.outputs.report.write_text(page(record, state), "utf-8", "replace")


def page(record: RunRecord, state: str) -> str:
    spec = record.spec
    took = (record.ended or time.time()) - record.started
    began = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(record.started))
    size = f"{count_text(record.workers, 'worker')} on {count_text(record.machines, 'machine')}"
    charts = "".join(map(chart, curves.charts(record)))
    sections = {
        "Cause": _cause(record),
        "Timeline": _timeline(record) if record.timeline else "",
        "Attempts": _attempts(record),
        "Receipt": _receipt(record),
        "Curves": f'<div class="charts">{charts}</div>' if charts else "",
    }
    about = f"{size} ({spec.cloud}), for {duration_text(took)} from {began}"
    return frame(f"{record.name}, run {record.number}", state, about, spec.command.words, sections)


def frame(
    title: str, state: str, about: str, command: Sequence[str], sections: Mapping[str, str]
) -> str:
    """Return a whole page. Only `sections` is HTML, by heading; empty ones are left out."""
    body = "\n".join(f"<h2>{heading}</h2>\n{part}" for heading, part in sections.items() if part)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{_escape(title)}</title>
<style>{kept_code.read("report/style.css")}</style>
<h1>{_escape(title)}: <span class="{_escape(state)}">{_escape(state)}</span></h1>
<p class="faint">{_escape(about)}<br>
<code>{_escape(shell.join(command))}</code></p>
{body}
</html>
"""


def _cause(record: RunRecord) -> str:
    cause = explain(record)
    if cause.kind in ("none", "running"):
        return ""
    evidence = "\n".join(cause.evidence)
    notes = "<br>".join(map(_escape, [*cause.notes, cause.hint] if cause.hint else cause.notes))
    shown = f"<pre>{_escape(evidence)}</pre>" if evidence else ""
    return f"<p><strong>{_escape(cause.message)}</strong></p>{shown}<p>{notes}</p>"


def _attempts(record: RunRecord) -> str:
    causes = {cause.attempt: cause.headline for cause in history(record)}
    rows = []
    for span in (span for span in record.timeline if span["phase"] == TRAINING):
        number, ended = span["attempt"], span["ended"] or record.ended or time.time()
        is_last = number == record.attempts - 1
        end = (record.error or "succeeded").split("\n")[0] if is_last else "asked to stop"
        times = (span["began"] - record.started, ended - span["began"])
        end = causes.get(number, end)
        rows.append([number, len(span["machines"]), *map(duration_text, times), end])
    return table(("Attempt", "Machines", "Began at", "Lasted", "End"), rows) if rows else ""


def _receipt(record: RunRecord) -> str:
    bill = receipt(record)
    lines = [(name, part.seconds, part.cost) for name, part in bill.parts.items()]
    lines.append(("in all", sum(seconds for _, seconds, _ in lines), bill.cost))
    rows = [[n, duration_text(s), money_text(cost, bill.currency)] for n, s, cost in lines]
    goodput = f"<p>Goodput: {_escape(text)}</p>" if (text := goodput_text(bill)) else ""
    if not bill.is_paid:
        return table(("Part", "Time"), (row[:2] for row in rows)) + goodput
    note = "Compute only, at the prices when the machines were rented. The cloud's bill may differ."
    return f'{table(("Part", "Time", "Cost"), rows)}{goodput}<p class="faint">{note}</p>'


def _timeline(record: RunRecord) -> str:
    """A row for each machine. One that took another's place has a row of its own."""
    start, end = record.started, record.ended or time.time()
    length = max(end - start, 1e-3)
    node_ranks: dict[str, int] = {}
    boxes: dict[str, list[str]] = {}

    def left(at: float) -> str:
        return f"left:{100 * min(max(at - start, 0), length) / length:.2f}%"

    def box(kind: str, began: float, ended: float, title: str, label: str = "") -> str:
        style = f"{left(began)};width:{100 * (ended - began) / length:.2f}%"
        title = _escape(f"{title}: {duration_text(ended - began)}")
        label = _escape(label) if ended - began > length / 12 else ""
        return f'<i class="{kind}" style="{style}" title="{title}"><u>{label}</u></i>'

    for span in record.timeline:
        began, ended, kept = span["began"], span["ended"] or end, span.get("kept")
        label = f"attempt {span['attempt']}" if span["phase"] == TRAINING else ""
        parts = [box(span["phase"], began, ended, label or span["phase"], label)]
        if started := span.get("training_began"):
            parts.append(box(START_UP, began, min(started, ended), f"start-up of {label}"))
            kept = kept and max(kept, started)
        if kept and kept < ended:
            parts.append(box("wasted", kept, ended, f"lost work of {label}"))
        for node_rank, key in enumerate(span["machines"]):
            boxes.setdefault(key, []).extend(parts)
            if label or key not in node_ranks:
                node_ranks[key] = node_rank if label or span is record.timeline[0] else -1
    for incident in record.incidents:
        if incident["kind"] in _MARKS and incident["id"] in boxes:
            title = _escape(f"{duration_text(incident['time'] - start)}: {incident['text']}")
            mark = f'<b style="{left(incident["time"])}" title="{title}">&#x2715;</b>'
            boxes[incident["id"]].append(mark)
    rows, seen = [], set()
    for key in sorted(boxes, key=lambda key: (node_ranks[key] < 0, node_ranks[key])):
        node_rank = node_ranks[key]
        new = ", new" if node_rank in seen else ""
        name = f"machine {node_rank}{new}" if node_rank >= 0 else "spare"
        seen.add(node_rank)
        rows.append(f'<span title="{_escape(key)}">{name}</span><div>{"".join(boxes[key])}</div>')
    ticks = "".join(f"<span>{duration_text(length * part / 4)}</span>" for part in range(5))
    legend = "".join(f'<span><i class="{k}"></i>{label}</span>' for k, label in _LEGEND.items())
    return (
        f'<div class="timeline">{"".join(rows)}<span></span><p>{ticks}</p></div>'
        f'<p class="legend">{legend}<span><b>&#x2715;</b> machine lost</span></p>'
    )


def chart(data: curves.Chart) -> str:
    xs, ys = zip(*(point for points in data.curves.values() for point in points), strict=True)
    (left, right), (low, high) = _range(xs), _range(ys)

    def x(value: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - 2 * _MARGIN) * (value - left) / (right - left):.1f}"

    def y(value: float) -> str:
        room = _HEIGHT - _BOTTOM - 2 * _MARGIN
        return f"{_MARGIN + room * (high - value) / (high - low):.1f}"

    parts, legend = [], []
    for tick in _ticks(low, high):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>'
        )
    for tick in _ticks(left, right):
        parts.append(f'<text x="{x(tick)}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:g}</text>')
    for number, (name, points) in enumerate(data.curves.items()):
        line = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        dot = f'<circle cx="{x(points[-1][0])}" cy="{y(points[-1][1])}" r="3"/>'
        parts.append(f'<g class="c{number}"><polyline points="{line}"/>{dot}</g>')
        legend.append(f'<span><i class="c{number}"></i>{_escape(name)} {points[-1][1]:.4g}</span>')
    title = _escape(data.title)
    return (
        f"<figure><figcaption>{title} <small>by {_escape(data.axis)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        f'{"".join(parts)}</svg><p class="legend">{"".join(legend)}</p></figure>'
    )


def _range(values: tuple[float, ...]) -> tuple[float, float]:
    low, high = min(values), max(values)
    margin = max(1, abs(high) / 10) if math.isclose(low, high, abs_tol=1e-30) else 0
    return low - margin, high + margin


def _ticks(low: float, high: float) -> Iterator[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if (high - low) / (unit * n) <= 5)
    return (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))


def _escape(value: object) -> str:
    return html.escape(printable(str(value)))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{_escape(head)}</th>" for head in heads)]
    lines += ["".join(f"<td>{_escape(cell)}</td>" for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
