"""Follows a report's links, and holds each figure to the runs that it comes from."""

import html
import json
import re
from math import isclose
from statistics import fmean
from urllib.parse import unquote

from migload.results.folder import open_run
from migload.scenario.slo import METRICS, figure_name
from migload.studies.digest import total_rps

# Columns whose figures are a study's or a plan's own, and no run's.
_OWN = re.compile(
    r"^(rank|trial|run|round|setting|energy|time|answered|bound|slo|limit)$|capacity|range|plan|predicted"
)
_FIGURE = re.compile(r"(\d[\d,]*(?:\.(\d+))?)(%| ms| s)?")
_LEVELS = (50, 90, 95, 99)


def walk(report):
    """How many figures were compared, and what is wrong, on a page and on all that it leads to."""
    queue, compared, faults = [report.resolve()], 0, []
    for page in queue:
        text = re.sub(r"(?s)<script>.*?</script>", "", page.read_text())
        points = list(_points(page, text))
        for target in _links(page, text) + [target for *_, target in points]:
            if not target.is_file():
                return compared, [f"{page} leads to {target}, which is not there"]
            queue += [target] * (target not in queue and target.suffix == ".html")
        for where, agrees in [*_rows_agree(page, text), *_points_agree(points)]:
            compared += 1
            faults += [f"{page.parent.name}: {where}"] * (not agrees)
    return compared, faults


def _links(page, text):
    found = (html.unescape(href) for href in re.findall(r'<a href="([^"#]+)"', text))
    return [(page.parent / unquote(href)).resolve() for href in found]


def _plain(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def _points(page, text):
    for title, figure in re.findall(r'(?s)<figcaption>(.*?)</figcaption>.*?json">(.*?)</script>', text):
        for trace in json.loads(figure)["data"]:
            for y, href in zip(trace["y"], trace.get("meta", {}).get("links", ()), strict=False):
                if href and isinstance(y, int | float):
                    yield _plain(title), y, (page.parent / unquote(href)).resolve()


def _points_agree(points):
    for title, y, target in points:
        run = open_run(target.parent)
        figures = (_figures(run, name).values() for name in (None, *run.summary.workloads))
        agrees = any(
            value is not None and isclose(y, value, rel_tol=1e-6) for own in figures for value in own
        )
        # A point that stands for several runs leads to the first, and its row is compared instead.
        if "against load" in title:
            yield f"{title}: no figure of {target.parent.name} is {y}", agrees


def _rows_agree(page, text):
    """On a run's own page, the tiles and the rows of its workloads. Elsewhere, the rows that lead to runs."""
    own = [page] * (page.parent / "summary.json").is_file()
    if own:
        tiles = re.findall(r"<dt>(Offered|Goodput|Mean power)[^<]*</dt><dd>(.*?)</dd>", text)
        yield from _cells_agree(
            {label: _plain(value).split("/")[0].rstrip(" W") for label, value in tiles}, own
        )
    for table in re.findall(r"(?s)<table.*?</table>", text):
        header = [_plain(heading) for heading in re.findall(r"(?s)<th\b[^>]*>(.*?)</th>", table)]
        for row in re.findall(r"(?s)<tr>(<td.*?)</tr>", table):
            cells = dict(zip(header, re.findall(r"(?s)<td[^>]*>(.*?)</td>", row), strict=True))
            shown = {heading: _plain(cell) for heading, cell in cells.items()}
            linked = {heading: runs for heading, cell in cells.items() if (runs := _runs(page, cell))}
            if own and header[:2] in (["Workload", "Requests"], ["Workload", "SLO"]):
                yield from _cells_agree(shown, own)
            elif len(linked) == 1:
                ((heading, runs),) = linked.items()
                yield f"{shown}: of several runs, and no mean", len(runs) == 1 or "mean" in shown[heading]
                yield from _cells_agree(shown, runs)
            elif "In" in shown:
                for heading, runs in linked.items():
                    yield from _cells_agree(shown | {shown["In"]: shown[heading].split(" (")[0]}, runs)


def _runs(page, cell):
    valid = re.sub(r"<a [^>]*>[^<]*invalid[^<]*</a>", "", cell)
    return [target for target in _links(page, valid) if (target.parent / "summary.json").is_file()]


def _cells_agree(row, pages):
    runs = [open_run(page.parent) for page in pages]
    names = list(runs[0].summary.workloads)
    lone = None if names[1:] else names[0]
    for heading, cell in row.items():
        if not (figure := _FIGURE.fullmatch(cell)) or _OWN.search(heading.lower()):
            continue
        first, _, rest = heading.partition(" ")
        name = first if first in names else row.get("Workload") or row.get("Chain to") or lone
        key = _key(rest if first in names else heading, row)
        values = [_figures(run, name).get(key) for run in runs]
        step = 10.0 ** -len(figure[2] or "")
        shown = float(figure[1].replace(",", "")) + step / 2 * (figure[3] == "%")
        weights = [run.summary.workloads[name].scheduled for run in runs] if key == "attainment" else None
        agrees = None not in values and abs(fmean(values, weights) - shown) <= step / 2 * 1.001
        yield f"'{heading}' shows {cell} in {next(iter(row.values()))}, and its runs have {values}", agrees


def _key(heading, row):
    key = re.sub(r"\bmean | ?ms$| ?(requests|sessions|chains)?/s$", "", heading.lower())
    if key in ("observed", "measured", "within bound", "within"):
        bound = next(row[name] for name in ("SLO", "Bound", "Figure") if name in row).lower()
        return f"within {bound}" if key.startswith("within") else bound
    return key.replace("chain's", row.get("Measure", "").lower())


def _figures(run, name):
    """By the headings that pages give them, in lower case and without units. Totals, unless of a workload."""
    summary, power = run.summary, run.summary.power
    figures = {"load": total_rps(run.scenario), "length": summary.duration_s}
    figures |= {"offered": summary.offered_rps, "goodput": summary.goodput_rps}
    if power:
        figures |= {"w": power.mean_w, "power": power.mean_w, "j per good request": power.j_per_good_request}
        figures["j per output token"] = power.j_per_output_token
    if not (own := summary.workloads.get(name)):
        return figures
    figures |= {"offered": own.offered_rps, "goodput": own.goodput_rps, "max": own.latency_ms.max}
    figures |= {"requests": own.scheduled, "failed": own.scheduled - own.ok}
    figures |= {
        "attainment": own.attainment and 100 * own.attainment,
        "output tokens": own.output_tokens_per_s,
    }
    figures |= {part: getattr(own.time_split, f"{part}_ms", None) for part in ("queue", "compute")}
    for metric in METRICS:
        if times := getattr(own, f"{metric}_ms"):
            figures |= {figure_name(metric, level).lower(): getattr(times, f"p{level}") for level in _LEVELS}
    for bound in own.bounds:
        figures |= dict.fromkeys((bound.name.lower(), bound.label), bound.observed_ms)
        figures[f"within {bound.label}"] = bound.attainment and 100 * bound.attainment
    if errors := own.max_errors:
        figures[f"within {errors.label}"] = 100 * errors.attainment
    return figures
