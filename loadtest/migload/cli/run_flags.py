"""From the flags of `migload run`, or of a bare Locust, to a run."""

from migload.common import progress
from migload.common.channel import Channel
from migload.common.errors import BadInput
from migload.common.files import check_unused
from migload.common.units import parse_seconds
from migload.gpu.consent import show_dry_run
from migload.results.folder import Run
from migload.run.active import Interrupted
from migload.run.flagged import flagged_scenario
from migload.run.flags import RunFlags
from migload.run.locust_process import KeptLocust
from migload.run.options import RunOptions
from migload.run.single import run_scenario
from migload.run.testbed import preview_testbed
from migload.scenario.overrides import override
from migload.scenario.schema import Scenario
from migload.scenario.unused import warn_unused_devices


def run_from_flags(
    flags: RunFlags, locust: KeptLocust | Channel | None = None, *, open_ended: bool = False
) -> Run | None:
    """The finished run, or the partial one after Ctrl-C. A dry run shows its changes, and gives None."""
    check_unused(flags.out)
    if flags.host and flags.emulate:
        raise BadInput("-H names running servers, and --emulate starts its own. Keep one.")
    limit_s = parse_seconds(flags.until_conclusive, bare_is_seconds=True) if flags.until_conclusive else None
    scenario = read_scenario(flags)
    warn_unused_devices(scenario, flags.layout)
    if flags.users > 1 and not any(workload.rate_per_user for workload in scenario.workloads):
        progress.note(
            "Notice: the number of users does not set the load here, since each 'rate' is a total. "
            "Use 'rate_per_user' for that, or --rate-scale."
        )
    options = RunOptions(flags.yes, flags.processes, flags.users, flags.emulate)
    if flags.dry_run:
        show_dry_run(preview_testbed(scenario, flags.layout, options))
        return None
    try:
        return run_scenario(
            scenario,
            layout=flags.layout,
            out=flags.out,
            label=flags.scenario.stem if flags.scenario else flags.model or "demo",
            options=options,
            until_conclusive_s=limit_s,
            locust=locust,
            open_ended=open_ended,
        )
    except Interrupted as interruption:
        return interruption.run


def read_scenario(flags: RunFlags) -> Scenario:
    return flagged_scenario(flags, _demo)


def _demo() -> Scenario:
    from migload.cli.demo import demo_scenario

    return override(demo_scenario(), duration="20s")
