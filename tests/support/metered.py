"""Live power from `power tune` and `compare` to their pages, on the stand-in's GPU or on a real one."""

import html
import json
import re
from statistics import fmean

import pytest


def tune_and_compare(run, scenario, out, limits_w, *flags):
    """`run` is given a command's words. Returns each page's first table, whose energy is that of its runs."""
    limits = ",".join(f"{watts:g}W" for watts in limits_w)
    run("power", "tune", scenario, "--power-limits", limits, *flags, "--yes", "--out", out / "tuned")
    rate = json.loads((out / "tuned/power.json").read_text())["scenario"]["workloads"][0]["rate"]
    search = ["--max-rate", rate, "--max-time", "60s", "--repeats", 1]
    run(
        "compare",
        scenario,
        "--power-limits",
        f"{limits_w[0]:g}W",
        *search,
        "--yes",
        "--out",
        out / "compared",
    )
    return [_metered_rows(out / name) for name in ("tuned", "compared")]


def _metered_rows(folder):
    table = re.search(r"(?s)<table.*?</table>", (folder / "report.html").read_text())[0]
    header, *lines = (
        re.findall(r"(?s)<t[hd]\b[^>]*>(.*?)</t[hd]>", row) for row in table.split("</tr>")[:-1]
    )
    rows = [dict(zip(map(_plain, header), map(_plain, cells), strict=True)) for cells in lines]
    for row, cells in zip(rows, lines, strict=True):
        pages = [folder / href for href in re.findall(r'href="([^"]+)"', "".join(cells))]
        assert pages and all("Power of each physical GPU" in page.read_text() for page in pages), row
        runs = [json.loads(page.with_name("summary.json").read_text()) for page in pages]
        assert all(run["origin"] | {"kind": "measured", "device": "gpu"} == run["origin"] for run in runs)
        good = sum(workload["good"] for run in runs for workload in run["workloads"].values())
        if good:
            joules = sum(run["power"]["energy_j"] for run in runs) / good
            assert float(row["J per good request"].replace(",", "")) == pytest.approx(joules, rel=0.006)
        if "W" in row:
            assert float(row["W"]) == pytest.approx(fmean(run["power"]["mean_w"] for run in runs), rel=0.006)
    return rows


def _plain(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
