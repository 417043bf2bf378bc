"""A profile from ordinary runs.

Triton's `batch_stats` give the time that each batch size took, and requests to an idle server show the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.profiles.rows import ProfileRow
from migload.results.records import Records
from migload.telemetry.triton_stats import History

_LEAST_PAIRS = 5
# A follower is sent in this part of its leader's life: too late to join its batch, and in time to queue.
_FOLLOWING = (0.15, 0.8)

# The server's speed is taken to be steady for this many of Triton's samples, which come each second.
_WINDOW_SAMPLES = 2
# Sizes are joined until a row rests on this many batches. The largest sizes may do with the least.
_ENOUGH_BATCHES = 30
_LEAST_BATCHES = 8
# A row stands for several instances only if they were all at work for about this share of the time.
_BUSY_SHARE = 0.7
# Watching for this long tells as much of the drift as one round of a sweep.
_ROUND_S = 10.0
_UNDELAYED = 1.3
_PASSES = 20


class LoneRequests(NamedTuple):
    """The requests that found no other open. A follower is the one request that queued behind such a one."""

    done_s: Floats
    latency_ms: Floats
    follower_ms: Floats
    """From a leader's answer to its follower's: a batch of one request, straight after another."""
    excess_ms: Floats
    """How much longer each leader took than its follower. They are too close together for drift to count."""

    def after_idle(self, transit_ms: float | None) -> dict[str, float | None]:
        """The columns of a profile that split the excess, for a server with one instance."""
        if len(self.excess_ms) < _LEAST_PAIRS:
            return {"transit_ms": transit_ms}
        excess_ms = max(0.0, float(np.median(self.excess_ms)))
        if transit_ms is None:
            return {"transit_ms": excess_ms}
        return {"transit_ms": min(transit_ms, excess_ms), "after_idle_ms": max(0.0, excess_ms - transit_ms)}


def lone_requests(records: Records) -> LoneRequests:
    # A chain's later steps are stored in the order in which their chains began.
    order = np.argsort(records.scheduled_ns, kind="stable")
    records = records.take(order[records.ok[order]])
    sent, done, latency = (ns / NS_PER_MS for ns in (records.sent_ns, records.done_ns, records.values_ns()))
    lone = 1 + np.flatnonzero(sent[1:-2] > np.maximum.accumulate(done)[:-3])
    when = (sent[lone + 1] - sent[lone]) / (done[lone] - sent[lone])
    leaders = lone[(when > _FOLLOWING[0]) & (when < _FOLLOWING[1]) & (sent[lone + 2] > done[lone])]
    follower_ms = done[leaders + 1] - done[leaders]
    # Followers that are answered with their leaders shared a delayed batch, or had instances of their own.
    if np.count_nonzero(follower_ms < latency[leaders] / 2) > len(leaders) / 4:
        leaders, follower_ms = leaders[:0], follower_ms[:0]
    return LoneRequests(done[lone] / 1000, latency[lone], follower_ms, latency[leaders] - follower_ms)


def transit_ms(records: Records, history: History) -> float | None:
    """The time that requests spend outside Triton, in the quieter seconds, as a stall inflates a mean.

    A second counts if Triton answered as many requests in it as we saw answered.
    """
    records = records.take(records.ok)
    done_s, edges_s = records.done_ns / NS_PER_S, history.times_s
    counts, total_ns = (np.histogram(done_s, edges_s, weights=w)[0] for w in (None, records.values_ns()))
    rise = history.rise(edges_s)
    same = (counts > 0) & (counts == rise["succeeded"].round())
    if not same.any():
        return None
    outside_ns = (total_ns - rise["server_ns"])[same] / counts[same]
    return max(0.0, float(np.quantile(outside_ns, 0.25)) / NS_PER_MS)


@dataclass(frozen=True)
class Observed:
    """One model on one server in one run. The tables have a row for each window of time."""

    middles_s: Floats
    lengths_s: Floats
    counts: dict[int, Floats]
    """By batch size, as is `busy_ms`."""
    busy_ms: dict[int, Floats]
    lone: LoneRequests | None
    """None where other requests may have been in the server."""
    transit_ms: float | None

    @classmethod
    def of(cls, records: Records | None, history: History, window_s: tuple[float, float]) -> "Observed":
        """`records` are those of all the server's requests, or None."""
        start_s, end_s = window_s
        times_s = history.times_s[(history.times_s >= start_s - 0.1) & (history.times_s <= end_s + 0.5)]
        edges_s = np.unique([*times_s[:-_WINDOW_SAMPLES:_WINDOW_SAMPLES], *times_s[:1], *times_s[-1:]])
        rise = history.rise(edges_s)
        sizes = [int(name.partition("@")[2]) for name in rise if name.startswith("executions@")]
        return cls(
            (edges_s[1:] + edges_s[:-1]) / 2,
            np.diff(edges_s),
            {size: rise[f"executions@{size}"] for size in sizes},
            {size: rise[f"busy_ns@{size}"] / NS_PER_MS for size in sizes},
            lone_requests(records.between(start_s, end_s)) if records else None,
            transit_ms(records, history) if records else None,
        )

    @property
    def instances(self) -> int:
        """As many as were surely at work together. Fewer than the server has can only understate it."""
        return max(1, int(self._busy + 1 - _BUSY_SHARE))

    @property
    def gap_ms(self) -> float | None:
        """An instance's mean time between two batches. If it was busy, its overhead is just under that."""
        if self._busy < _BUSY_SHARE:
            return None
        idle_s = max(0.0, self.instances - self._busy) * self.lengths_s.sum()
        return float(1000 * idle_s / np.sum(list(self.counts.values())))

    @property
    def _busy(self) -> float:
        return float(np.sum(list(self.busy_ms.values())) / 1000 / self.lengths_s.sum())


def fit_rows(observed: Sequence[Observed], columns: dict[str, Any]) -> tuple[list[ProfileRow], list[str]]:
    """The rows of one model on one kind of slice, with warnings that begin with a verb."""
    sizes = np.array(sorted({size for each in observed for size, n in each.counts.items() if n.any()}))
    counts, busy_ms = (_table(observed, name, sizes) for name in ("counts", "busy_ms"))
    if counts.sum() < _LEAST_BATCHES:
        return [], [f"ran under {_LEAST_BATCHES} batches, so it has no row. Run it for longer."]
    used = counts.any(axis=1)
    base_ms, slowness = _separate(counts[used], busy_ms[used])
    middles_s = np.concatenate([each.middles_s for each in observed])
    owners = np.repeat(np.arange(len(observed)), [len(each.middles_s) for each in observed])
    spells = [(middles_s[used & (owners == n)], slowness[owners[used] == n]) for n in range(len(observed))]
    shared, spread = _from_lone_requests(observed, spells, base_ms, counts[:, 0].sum())
    if used.sum() > 1:
        # Part of the difference between windows is the chance of their few batches.
        weights = np.minimum(counts[used].sum(axis=1), _ENOUGH_BATCHES)
        chance = np.average((spread.std if spread else 0) ** 2 / counts[used].sum(axis=1), weights=weights)
        variance = float(np.cov(np.log(slowness), aweights=weights))
        shared["drift"] = min(1.0, float(np.sqrt(max(0.0, variance - chance))))
        shared["rounds"] = max(2, round(sum(each.lengths_s.sum() for each in observed) / _ROUND_S))
    if "batch_overhead_ms" not in shared:
        gaps_ms = [each.gap_ms for each in observed if each.gap_ms is not None]
        shared |= {"batch_overhead_ms": min(gaps_ms)} if gaps_ms else {}
    rows = []
    for batch, latency_ms, batches in _joined(sizes, base_ms, counts.sum(axis=0)):
        cycle_ms = latency_ms + shared.get("batch_overhead_ms", 0)
        own = {"batch": batch, "latency_ms": latency_ms, "batches": batches}
        own["throughput"] = 1000 * batch * columns["instances"] / cycle_ms
        if spread:
            # Stalls hit a batch at random, so their variance grows in proportion to its time.
            scale_ms = float(np.sqrt(base_ms[0] * latency_ms))
            own["latency_std_ms"] = spread.std * scale_ms
            own["latency_p50_ms"] = cycle_ms + (spread.median - 1) * scale_ms
            own["latency_max_ms"] = cycle_ms + spread.stall * base_ms[0]
        rows.append(ProfileRow(**columns | shared | own))
    return rows, [
        f"had batches of up to {rows[-1].batch}, and a plan uses none larger. To see larger ones, add a run "
        "with 'concurrency' at twice the batch limit."
    ]


class _Spread(NamedTuple):
    """Of the smallest batch's time, as shares of its mean."""

    std: float
    median: float
    stall: float
    """How far the longest lay above the mean."""


def _table(observed: Sequence[Observed], name: str, sizes: NDArray[np.int64]) -> Floats:
    parts = [[getattr(each, name).get(size, 0 * each.lengths_s) for size in sizes] for each in observed]
    return np.concatenate([np.reshape(part, (len(sizes), -1)).T for part in parts])


def _separate(counts: Floats, busy_ms: Floats) -> tuple[Floats, Floats]:
    """Each size's time at the usual speed, and each window's slowness.

    A queue grows while a server is slow, so plain means would make large batches look slower than they are.
    """
    slowness = np.ones(len(counts))
    for _ in range(_PASSES):
        base_ms = busy_ms.sum(axis=0) / (slowness @ counts)
        slowness = busy_ms.sum(axis=1) / (counts @ base_ms)
        slowness /= np.exp(np.log(slowness).mean())
    return base_ms, slowness


def _from_lone_requests(
    observed: Sequence[Observed], spells: Sequence[tuple[Floats, Floats]], base_ms: Floats, smallest: float
) -> tuple[dict[str, Any], _Spread | None]:
    """The columns that all rows share. It takes the cost of idling out of the smallest batch's time."""
    parts = [
        (*each.lone, each.lone.latency_ms / np.interp(each.lone.done_s, *spell))
        for each, spell in zip(observed, spells, strict=True)
        if each.lone and len(spell[0])
    ]
    transits = [each.transit_ms for each in observed if each.transit_ms is not None]
    transit = float(np.median(transits)) if transits else None
    if not parts:
        return {"transit_ms": transit}, None
    *pooled, steady_ms = map(np.concatenate, zip(*parts, strict=True))
    lone = LoneRequests(*pooled)
    if len(steady_ms) < _ENOUGH_BATCHES:
        return {"transit_ms": transit}, None
    # A lone request that is in the server far longer than its batch takes has waited out a queue delay.
    delayed = steady_ms.mean() - (transit or 0) > _UNDELAYED * base_ms[0]
    shared: dict[str, Any] = {"transit_ms": transit} if delayed else lone.after_idle(transit)
    idle_ms = shared.get("after_idle_ms") or 0.0
    base_ms[0] -= min(idle_ms * min(1, len(steady_ms) / smallest), base_ms[0] / 2)
    if len(lone.excess_ms) >= _ENOUGH_BATCHES and not delayed:
        cycle_ms = steady_ms.mean() - idle_ms - shared["transit_ms"]
        shared["batch_overhead_ms"] = max(0.0, float(cycle_ms - base_ms[0]))
    below_mean = (steady_ms.mean() - np.median(steady_ms)) / base_ms[0]
    std, stall = (float(ms / base_ms[0]) for ms in (steady_ms.std(), steady_ms.max() - steady_ms.mean()))
    return shared, _Spread(std, 1 - min(0.5, float(below_mean)), stall)


def _joined(sizes: NDArray[np.int64], base_ms: Floats, counts: Floats) -> Iterator[tuple[int, float, int]]:
    """A batch size, its time and its number of batches, for each run of sizes that has enough of them."""
    first = 0
    for end in range(1, len(sizes) + 1):
        part = slice(first, end)
        if counts[part].sum() >= (_ENOUGH_BATCHES if end < len(sizes) else _LEAST_BATCHES):
            size, time_ms = (np.average(values[part], weights=counts[part]) for values in (sizes, base_ms))
            # Rounded down, since a time is no smaller than that of fewer samples.
            yield int(size + 1e-9), float(time_ms), round(counts[part].sum())
            first = end
