"""A power sweep's answer in words, and what a reader should know before trusting it."""

from migload.common.wording import plural
from migload.studies.power.document import GpuSetting, Outcome, PowerStudy, SettingResult

MOST_DETAILED_JOBS = 12


def power_answer(study: PowerStudy) -> str:
    if not study.complete:
        return f"The sweep {'was interrupted' if study.interrupted else 'failed'}, so it has no answer."
    bound = f"within a slowdown of {study.max_slowdown * 100:g}%"
    if len(study.jobs) > 1:
        savings = [-job.j_per_unit.change for job in study.jobs if job.j_per_unit]
        span = (
            f", and save {abs(min(savings)):.0%} to {abs(max(savings)):.0%} of the energy" if savings else ""
        )
        return f"{plural(len(savings), 'job')} of {len(study.jobs)} have a best setting {bound}{span}."
    (job,) = study.jobs
    keeps = "meets every SLO" if job.unit == "good request" else f"stays {bound}"
    first = next((point for point in job.points if point.missed), None)
    miss = f" {setting_name(first.setting, job)} {objection(first)}." if first else ""
    if not any(point.judged for point in job.points):
        return "No run was valid, so there is no answer. Each run's report says why."
    if job.best is None:
        return f"No setting {keeps}.{miss} Lower the load, or take a larger layout."
    return _choice(job, job.best, keeps) + miss


def _choice(job: Outcome, best: GpuSetting, keeps: str) -> str:
    name, energy = setting_name(best, job), job.j_per_unit
    if best == job.default:
        return f"Keep the default, {job.default}: no setting that {keeps} takes less energy."
    if energy is None or energy.change >= 0:
        return f"{name} takes the least energy of the settings at which it {keeps}."
    doubt = f" (95% range {-energy.interval[1]:.1%} to {-energy.interval[0]:.1%})" if energy.interval else ""
    fresh = " in fresh runs" * job.confirmed
    if job.tied:
        saving = f"a saving of {-energy.change:.1%}{fresh}{doubt}"
        return f"{name} ties with the default, {job.default}, as {saving} is within the noise."
    return f"{name} {keeps} with {-energy.change:.1%} less energy per {job.unit}{fresh}{doubt}."


def power_warnings(study: PowerStudy) -> list[str]:
    notices = [*filter(None, [study.stopped_by]), *study.warnings]
    if len(study.jobs) > MOST_DETAILED_JOBS:
        notices.append("There are too many jobs to draw each one's curve. Choose some with --job.")
    # A recorded sweep refuses the flags of a live one.
    longer = "Lengthen them with -t" if study.live else "Record a sweep with longer runs"
    more = "Raise -t or --repeats" if study.live else "Record a sweep with more runs"
    for job in study.jobs if study.complete else ():
        name = f"{job.job}: " if len(study.jobs) > 1 else ""
        if job.best and not job.confirmed and study.origin.kind == "measured":
            notices.append(f"{name}The sweep ended before fresh runs confirmed this choice. Run it again.")
        if len(job.points) == 1:
            notices.append(f"{name}There is only one setting, so nothing was compared. Check the job's rows.")
        if job.best and not job.conclusive:
            notices.append(f"{name}Some runs were too short to be sure of the SLOs. {longer}.")
        if job.tied:
            notices.append(f"{name}The saving is within the noise between runs. {more}.")
        if any(point.setting == job.default and point.rejected for point in job.points) and job.best:
            notices.append(f"{name}The default setting itself did not pass, so there is little headroom.")
    return notices


def setting_name(setting: GpuSetting, job: Outcome) -> str:
    if setting.clock_mhz and setting.power_limit_w == job.default.power_limit_w:
        return f"{setting.clock_mhz} MHz"
    return str(setting)


def objection(point: SettingResult) -> str:
    """Why a rejected setting cannot be chosen."""
    return ": ".join(filter(None, (point.rejected, point.missed)))
