"""Traces whose rates are known."""

import numpy as np


def series(folder, step_minutes=1, start="2025-03-03T00:00", **columns):
    """The `arrivals` of a Grafana export, with a column of rates for each workload."""
    count = len(next(iter(columns.values())))
    dates = (np.datetime64(start) + step_minutes * np.arange(count)).astype(str)
    rows = (
        ",".join([date, *(f"{rate:.2f} req/s" for rate in rates)])
        for date, *rates in zip(dates, *columns.values(), strict=True)
    )
    (file := folder / f"{'-'.join(columns)}.csv").write_text("\n".join([",".join(["Time", *columns]), *rows]))
    return {"trace": {"file": str(file)}}


def days(count, low, high, step_minutes=1, peak_hour=12):
    hours = np.arange(0, 1440 * count, step_minutes) / 60
    return low + (high - low) * (1 + np.cos(2 * np.pi * (hours - peak_hour) / 24)) / 2
