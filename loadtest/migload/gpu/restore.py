"""Finishing the clean-up of a migload that was killed."""

import os
import time

from migload.common.errors import CannotMeasure, MigloadError
from migload.common.files import read_document
from migload.common.progress import note
from migload.common.signals import shielded
from migload.gpu import mig
from migload.gpu.consent import ask, show_dry_run
from migload.gpu.devices import occupant
from migload.gpu.journal import abandoned, journal_path
from migload.gpu.lease import Journal, boot_id, needing_root, put_back, taken_by_another
from migload.gpu.locks import Lock
from migload.gpu.nvml import Gpu, gpus, session


def restore(*, yes: bool = False, dry_run: bool = False) -> None:
    """Put back every GPU that has a journal and no running owner. One that fails does not stop the rest."""
    uuids, failures = abandoned(), []
    if not uuids:
        note("Nothing to restore: no GPU was left changed.")
        return
    with session():
        present = {gpu.uuid: gpu for gpu in gpus()}
        for uuid in uuids:
            try:
                if uuid not in present:
                    raise CannotMeasure(f"This host has no {uuid}. Restore it on the host that has.")
                _restore(present[uuid], yes=yes, dry_run=dry_run)
            except MigloadError as error:
                failures.append(f"{error}\nTo leave it as it is, delete {journal_path(uuid)}")
    if failures:
        raise CannotMeasure("\n".join(failures))


def _restore(gpu: Gpu, *, yes: bool, dry_run: bool) -> None:
    path = journal_path(gpu.uuid)
    with Lock(gpu.uuid) as lock:
        if not lock.acquire():
            raise taken_by_another(gpu)
        lock.require_real()
        journal = read_document(path, Journal)
        changes = [f"{gpu} goes back to: {_describe(journal)}."]
        if dry_run:
            show_dry_run(changes)
            return
        warnings = []
        if journal.boot_id != boot_id():
            warnings.append("The host has rebooted since, and someone may have reconfigured the GPU.")
        # Anyone can write to the state folder, and root must not act on another user's file without asking.
        if path.lstat().st_uid not in (0, os.geteuid(), int(os.getenv("SUDO_UID", "0"))):
            warnings.append("The journal was written by another user.")
        ask([*changes, *warnings], yes=yes or not warnings)
        with needing_root(gpu):
            if journal.mig_state and journal.mig_state != mig.read_state(gpu):
                _wait_until_idle(gpu)
        with shielded():
            put_back(gpu, journal)
        note(f"{gpu} is restored.")


def _wait_until_idle(gpu: Gpu) -> None:
    """The servers of a killed run take a few seconds to end."""
    deadline = time.monotonic() + 2 * mig.RELEASE_S
    while other := occupant(gpu):
        if time.monotonic() >= deadline:
            raise CannotMeasure(f"{gpu} is in use by {other}, so its layout stays. Retry once it is idle.")
        time.sleep(0.1)


def _describe(journal: Journal) -> str:
    parts = []
    if state := journal.mig_state:
        instances = ", ".join(f"{instance.name} at {instance.start}" for instance in state.instances)
        parts.append(f"MIG on with {instances or 'no instances'}" if state.enabled else "MIG off")
    if journal.power_limit_mw:
        parts.append(f"a power limit of {journal.power_limit_mw / 1000:g} W")
    if journal.clock_locked:
        parts.append("an unlocked clock")
    return "; ".join(parts)
