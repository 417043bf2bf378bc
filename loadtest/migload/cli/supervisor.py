"""The supervisor as a child of a bare `locust -f`. Its first message holds the flags."""

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from migload.common import progress
from migload.common.channel import Channel, Closed
from migload.common.errors import Exit
from migload.common.imports import (
    collect_rarely,
    import_numpy_without_threads,
    import_secrets_without_openssl,
)
from migload.common.signals import interruptible, on_stop_signal, shielded
from migload.common.stdout import harden_output
from migload.load.messages import Done, Hello, RunRequest, RunStatus

if TYPE_CHECKING:
    from migload.results.folder import Run


def main() -> None:
    collect_rarely()
    import_secrets_without_openssl()
    harden_output()
    channel = Channel.inherited(int(sys.argv[1]))
    request = channel.receive()
    assert isinstance(request, RunRequest)
    sys.argv = request.command
    run, done = None, Done(Exit.OK)
    with on_stop_signal(lambda: None):
        try:
            with interruptible(), progress.keeping_warnings():
                # An import can swallow the exception of a signal, and Locust sends only one.
                with shielded():
                    channel.send(Hello())
                    threading.Thread(target=_stop_with_locust, args=(channel,), daemon=True).start()
                    import_numpy_without_threads()
                    from pydantic import TypeAdapter

                    from migload.cli.run_flags import run_from_flags
                    from migload.common.validation import validating
                    from migload.gpu.journal import pending_notice
                    from migload.run.flags import RunFlags

                if notice := pending_notice():
                    progress.warn(notice)
                with validating():
                    flags = TypeAdapter(RunFlags).validate_python(request.flags)
                run = run_from_flags(flags, channel, open_ended=request.open_ended)
            if run:
                channel.send(_final_status(run))
                done = _done(run, flags.require_conclusive)
        except KeyboardInterrupt:
            done = Done(Exit.INTERRUPTED, answer="The test was stopped before its load began.")
        except Exception as error:
            done = Done(progress.report_failure(error), error=str(error))
        channel.send(done)
        # Locust closes the channel once it has printed its own tables, so that the verdict comes last.
        with suppress(Closed):
            while True:
                channel.receive()
        if run:
            from migload.report.run import print_run

            print_run(run)


def _final_status(run: "Run") -> RunStatus:
    from migload.run.statuses import final_statuses

    summary = run.summary
    return RunStatus(
        "finished",
        str(summary.origin),
        final_statuses(run.scenario, summary),
        summary.power.mean_w if summary.power else None,
        summary.power_absent,
        summary.duration_s,
        warnings=summary.warnings,
    )


def _done(run: "Run", require_conclusive: bool) -> Done:
    from migload.report.run_sentences import lead, not_conclusive

    summary = run.summary
    return Done(
        summary.exit_status(require_conclusive=require_conclusive),
        summary.verdict,
        str((run.folder / "report.html").resolve()),
        answer="\n".join(filter(None, [lead(summary), *summary.reasons, not_conclusive(summary)])),
        partial=not summary.complete,
    )


def _stop_with_locust(channel: Channel) -> None:
    poller = select.poll()
    poller.register(channel.socket, select.POLLHUP)
    poller.poll()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
