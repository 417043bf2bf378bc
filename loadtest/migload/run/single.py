"""One run from start to end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from migload.common.channel import Channel
from migload.common.errors import BadInput
from migload.common.files import LOCK_FILE, check_unused, claim_folder, locked
from migload.results.chains import WorkloadRecords
from migload.results.folder import MANIFEST_NAME, Run
from migload.results.trends import queue_growing
from migload.run.live import Progress
from migload.run.locust_process import KeptLocust
from migload.run.options import RunOptions
from migload.run.testbed import new_run, open_testbed
from migload.scenario.schema import Scenario

_LOOK_GROWTH = 1.5


def run_scenario(
    scenario: Scenario,
    *,
    layout: str | None = None,
    out: Path | None = None,
    label: str = "run",
    options: RunOptions,
    until_conclusive_s: float | None = None,
    locust: KeptLocust | Channel | None = None,
    open_ended: bool = False,
) -> Run:
    """Serve, load, judge and undo. After Ctrl-C it raises `Interrupted`, which holds the partial run."""
    layout = scenario.layout_name(layout)
    watch = None
    if until_conclusive_s:
        watch = _UntilConclusive(scenario, until_conclusive_s)
        scenario = scenario.model_copy(update={"duration": until_conclusive_s})
    looks = len(watch.looks_s) if watch else 1
    with _folder(out, label) as folder:
        active = new_run(folder, scenario, layout, options)
        # The GPUs are given back before the summary, which takes minutes for a long run.
        with (
            active.recording(_write_reports),
            open_testbed(scenario, layout, folder / "logs", options, locust) as testbed,
        ):
            testbed.load(active, scenario, watch, looks=looks, open_ended=open_ended)
    return active.result


def _write_reports(run: Run) -> None:
    from migload.report.run import write_run_report

    if run.scenario.profile and run.summary.complete:
        from migload.simulation.prediction import save_prediction

        save_prediction(run)
    write_run_report(run)


@contextmanager
def _folder(out: Path | None, label: str) -> Iterator[Path]:
    """A run that fails before it has anything to show leaves no folder, so the same --out works again."""
    existed = out is not None and out.exists()
    folder = claim_folder(out, label)
    with locked(folder):
        check_unused(folder)
        try:
            yield folder
        except BaseException as error:
            # Logs are worth keeping when a server failed, and not when the input was wrong.
            if isinstance(error, BadInput) and not (folder / MANIFEST_NAME).exists():
                shutil.rmtree(folder / "logs", ignore_errors=True)
            (folder / LOCK_FILE).unlink(missing_ok=True)
            for empty in [folder / "logs"] + ([] if existed else [folder]):
                with suppress(OSError):
                    empty.rmdir()
            raise


class _UntilConclusive:
    """Ends a run once its verdict is sure. It looks at a few set times, which the intervals allow for."""

    def __init__(self, scenario: Scenario, limit_s: float) -> None:
        if not any(workload.slo for workload in scenario.workloads):
            raise BadInput("--until-conclusive needs a verdict to wait for. Give a workload an SLO.")
        self._workloads = scenario.workloads
        self.looks_s = [min(scenario.duration or 10.0, limit_s)]
        while self.looks_s[-1] < limit_s:
            self.looks_s.append(min(self.looks_s[-1] * _LOOK_GROWTH, limit_s))
        self._coming_s = self.looks_s[:-1]

    def __call__(self, live: Progress) -> bool:
        if not self._coming_s or live.settled_s < self._coming_s[0]:
            return False
        self._coming_s = [look_s for look_s in self._coming_s if look_s > live.settled_s]
        records = live.settled()
        sure = []
        for index, workload in enumerate(self._workloads):
            if workload.slo:
                played = WorkloadRecords.of(records, self._workloads, index)
                judgement = played.judge(workload.slo, live.settled_s, len(self.looks_s))
                if judgement.starved or (judgement.verdict == "missed" and judgement.conclusive):
                    return True
                sure.append(judgement.conclusive and not queue_growing(played.judged(workload.slo)))
        return all(sure)
