"""The points of a token server: one limit on sequences each, measured by a few short loads and their fit."""

import numpy as np

from migload.common.errors import BadInput, CannotMeasure
from migload.common.units import NS_PER_S
from migload.load.outcomes import NEVER
from migload.load.protocols.server_limits import ServerLimits
from migload.profiles.requests import SeenRequests, open_at
from migload.profiles.rows import MAX_TOKENS, ProfileRow
from migload.results.folder import Run, open_run
from migload.results.records import Records
from migload.scenario.workload import Workload
from migload.simulation.tokens.command import SEQUENCES, limit_in
from migload.simulation.tokens.engine import StepTimes
from migload.simulation.tokens.fit import fit_row, slowness
from migload.studies.profile.figures import Figures
from migload.studies.profile.own_server import OwnServerBench, answered_rps
from migload.studies.profile.reserved_slice import LAYOUT
from migload.studies.profile.sweep import ProfilePoint
from migload.studies.profile.token_fitting import LoadedServer, with_assumptions
from migload.studies.profile.token_loads import TokenTraffic, designed_loads

# The part of a point's duration that a load lasts, if it only sets one term apart.
_SHORT_LOAD = 0.25
# At this load some requests find the server idle, and some come into the middle of another's step.
_OPEN_LOAD = 0.6
_OPEN_REQUESTS = 16
_MOST_FULL_S = 60.0
# The loads are sent again if they leave the fit open, as one stall in so few requests can.
_ATTEMPTS = 3
_PLACE_IT = 'Put "{max_batch}" after the flag that sets that, such as --max-num-seqs or --parallel'


class TokenProfiler:
    def __init__(
        self, bench: OwnServerBench, traffic: TokenTraffic, rounds: dict[str, list[list[str]]]
    ) -> None:
        """`rounds` has the folders of each point's runs so far, and gains those that are made here."""
        self._bench, self._traffic, self._rounds = bench, traffic, rounds
        self._scenario, self.warnings = bench.testbed.scenario, bench.warnings

    def length_of(self, point: ProfilePoint) -> None:
        return None

    def measure(self, point: ProfilePoint) -> Figures:
        bench, limits = self._bench, self._limits(point)
        context = min(limits.max_request_tokens or MAX_TOKENS, limits.kv_tokens or MAX_TOKENS)
        if limits.engine == "llama.cpp" and not self._traffic.outputs.any():
            # It embeds a text in one step, or not at all.
            context = min(context, limits.max_batch_tokens or context)
        if (longest := self._traffic.longest) > context:
            note = f"The longest request has {longest:,} tokens, and the server has room for {context:,}."
            if limits.kv_pool == "split" and limits.max_batch != 1:
                note += f" It splits its context among its {limits.max_batch} slots."
            return with_assumptions(limits)[0] | {"status": "oom", "note": note}
        base = self._scenario.workloads[0]
        loads = [load.workload(base) for load in designed_loads(self._traffic, limits, context)]
        # The first requests settle how the server counts a prompt, which typical ones show best.
        bench.testbed.targets.probe(self._scenario.model_copy(update={"workloads": loads[-1:]}))
        bench.warm(point, loads[0])
        limits, folder = self._limits(point), bench.reserved.folder
        rounds = self._rounds.setdefault(f"{point.place.gpu_type} {point}", [])
        each: list[list[Run]] = [[open_run(folder / name) for name in names] for names in [*rounds, []]]
        for _ in range(_ATTEMPTS):
            runs, figures = self._send(point, loads, limits.max_batch or 1)
            each[-1] += runs
            try:
                fitted = _fitted(point, limits, each)
            except BadInput as error:
                cause = error
            else:
                rounds.append([str(run.folder.relative_to(folder)) for run in each[-1]])
                return fitted | figures | {"energy_j_per_sample": None}
        raise CannotMeasure(f"Its loads did not settle its times. {cause}")

    def _limits(self, point: ProfilePoint) -> ServerLimits:
        """As the runs will store them, with the `max_batch` that is in force."""
        testbed = self._bench.testbed
        testbed.targets.read_limits(testbed.servers)
        limits = testbed.targets.endpoints[0].limits
        assert limits
        asked, told = self._scenario.layouts[LAYOUT].specs[0].max_batch, limits.max_batch
        if asked and told and asked != told:
            raise CannotMeasure(
                f"It was given a {{max_batch}} of {asked}, and says that it runs {told} requests at once. "
                f"{_PLACE_IT}, or else lower --batch."
            )
        limits.max_batch = told or asked or limit_in(self._scenario.own_servers[point.model], SEQUENCES)
        if not limits.max_batch:
            raise BadInput(
                f"The server of '{point.model}' does not say how many requests it runs at once. "
                f"{_PLACE_IT}, and give the model a 'max_batch'."
            )
        return limits

    def _send(self, point: ProfilePoint, loads: list[Workload], max_batch: int) -> tuple[list[Run], Figures]:
        bench, duration_s, (*apart, full) = self._bench, self._scenario.duration or 0, loads
        runs = [bench.run(point, workload, _SHORT_LOAD * duration_s) for workload in apart]
        if (streams := _most_streams(runs[0].records())) > max_batch:
            raise BadInput(
                f"The server of '{point.model}' streamed {streams} answers at once, so {max_batch} is not "
                f"its limit. {_PLACE_IT}."
            )
        # Power is read while the server is full, and must take in whole answers besides their prompts.
        token_ms = next(iter(runs[0].summary.workloads.values())).tpot_ms
        answer_s = ((token_ms and token_ms.p50) or 0) / 1000 * float(self._traffic.outputs.mean())
        duration_s = max(duration_s, round(min(2 * answer_s, _MOST_FULL_S), 1))
        run, figures = bench.metered(point, full, duration_s)
        rate = _OPEN_LOAD * answered_rps(run)
        poisson = full.model_copy(update={"concurrency": None, "rate": rate})
        return [
            *runs,
            run,
            bench.run(point, poisson, max(duration_s, round(_OPEN_REQUESTS / rate, 1))),
        ], figures


def _fitted(point: ProfilePoint, limits: ServerLimits, rounds: list[list[Run]]) -> Figures:
    """One fit to all rounds. How much slower or faster each of them was is the drift.

    Rounds too unlike to be fitted together are the very ones that the speed and its drift must take in.
    """
    seen = [[LoadedServer.of(run, 0).seen for run in runs] for runs in rounds]
    settings, note = with_assumptions(limits)
    if not (limits.max_batch_tokens and limits.kv_tokens):
        note += " For that, give this folder to `migload profile fit`."
    columns = point.columns | settings | {"origin": "measured", "note": note}
    row = _fit_to_most(seen, columns)
    if len(rounds) == 1:
        return row.model_dump() | {"rounds": 1}
    slow = np.log([slowness(row, own) for own in seen])
    usual = StepTimes.of(row).slowed(float(np.exp(slow.mean())))._asdict()
    return row.model_dump() | usual | {"drift": min(1.0, float(slow.std(ddof=1))), "rounds": len(rounds)}


def _fit_to_most(rounds: list[list[SeenRequests]], columns: Figures) -> ProfileRow:
    try:
        return fit_row([run for own in rounds for run in own], columns)
    except BadInput:
        if len(rounds) == 1:
            raise
        return _fit_to_most(rounds[:-1], columns)


def _most_streams(records: Records) -> int:
    """Only the middle half of each answer counts, since the client may read two ends in either order."""
    if records.quarter_ns is None or records.three_quarters_ns is None:
        return 0
    long_enough = (records.quarter_ns != NEVER) & (records.three_quarters_ns > records.quarter_ns)
    starts, ends = (ns[long_enough] / NS_PER_S for ns in (records.quarter_ns, records.three_quarters_ns))
    return int(open_at(starts, starts, ends).max(initial=0))
