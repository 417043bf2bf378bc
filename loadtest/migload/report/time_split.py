"""The chart of where a request's time went."""

from collections.abc import Mapping

from migload.report.charts import QUIET_COLOUR, Chart, colour
from migload.results.summary import TimeSplit


def stack_latency(chart: Chart, splits: Mapping[str, TimeSplit]) -> Chart:
    """A bar in parts for each name. Without Triton's own times there are no parts to show."""
    if any(split.queue_ms is not None for split in splits.values()):
        inks = {"client": QUIET_COLOUR, "network": colour(4), "queue": colour(1), "compute": colour(0)}
        for part, ink in inks.items():
            values = [getattr(split, f"{part}_ms") for split in splits.values()]
            chart.bars(part, list(splits), values, colour=ink, horizontal=True, stacked=True)
    return chart
