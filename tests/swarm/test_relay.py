"""The code that leads a run inside Locust, with the test as the supervisor and as the workers."""

import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import gevent
import pytest
from locust.runners import STATE_MISSING, MasterRunner

from migload.common.channel import unpack
from migload.common.errors import Exit
from migload.load import messages
from migload.swarm import lifecycle
from migload.swarm.options import run_flags
from migload.swarm.peers import TO_MASTER, TO_WORKER, listen, send
from migload.swarm.relay import RunRelay
from migload.swarm.worker_pool import WorkerPool
from support.locusts import SupervisorEnd, batch, environment, until

PREPARE = messages.Prepare({}, [("gRPC", "=search")], warmup_s=0.5)


@pytest.fixture
def locust(monkeypatch):
    """A headless Locust with `-t 7`, whose supervisor has its servers up."""
    env, supervisor = environment("-t", "7"), SupervisorEnd()
    made = SimpleNamespace(env=env, supervisor=supervisor, to_worker=[], signals={}, quits=[])

    def start_relay(environment, run_time):
        made.run_time, made.relay = run_time, RunRelay(environment, supervisor)
        return made.relay

    monkeypatch.setattr(lifecycle, "start_relay", start_relay)
    monkeypatch.setattr(gevent, "signal_handler", made.signals.__setitem__)
    monkeypatch.setattr(env.runner, "quit", lambda: made.quits.append(True))
    listen(env.runner, TO_WORKER, made.to_worker.append)
    made.from_worker = lambda message: send(env.runner, TO_MASTER, message)
    yield made
    supervisor.close()
    until(made.relay.done.is_set)
    env.runner.greenlet.kill()


@pytest.fixture
def loading(locust):
    locust.supervisor.say(PREPARE)
    lifecycle.LocustLifecycle(locust.env)
    starting = gevent.spawn(locust.env.events.test_start.fire, environment=locust.env)
    until(lambda: locust.to_worker)
    locust.from_worker(messages.EngineReady(0))
    assert not starting.ready(), "Locust spawned its users before the clock began"
    locust.supervisor.say(messages.Start(time.monotonic_ns()))
    until(starting.ready)
    return locust


def exit_status(locust):
    locust.env.events.quitting.fire(environment=locust.env)
    return locust.env.process_exit_code


def test_a_run_from_its_job_to_its_exit_status(loading):
    assert (loading.run_time, loading.env.parsed_options.run_time) == ("7s", None)
    assert [type(message) for message in loading.to_worker] == [messages.Prepare, messages.Start]
    records, finished = batch(10, 30), messages.Finished(0, scheduled=2, end_ns=1)
    loading.from_worker(records)
    loading.from_worker(finished)
    assert loading.supervisor.heard == [messages.AllReady(1), records, finished]
    loading.supervisor.say(messages.Done(Exit.MISSED, "missed"))
    until(lambda: loading.quits)
    assert exit_status(loading) == Exit.MISSED


def test_locusts_table_forgets_the_warmup_and_holds_no_formula(loading):
    loading.from_worker(batch(500, scheduled_s=0.1))
    assert loading.env.stats.total.num_requests == 1
    loading.from_worker(batch(10, 30))
    (entry,) = loading.env.stats.entries.values()
    assert (entry.num_requests, entry.avg_response_time, entry.method) == (2, 20, "gRPC")
    assert not entry.name.startswith("=")


def test_a_supervisor_that_fails_before_the_load_gives_locust_its_status(locust):
    locust.supervisor.say(messages.Done(Exit.BAD_INPUT, error="No such layout."))
    with pytest.raises(SystemExit) as ended:
        lifecycle.LocustLifecycle(locust.env)
    assert (ended.value.code, locust.to_worker) == (Exit.BAD_INPUT, [])


def test_a_supervisor_that_dies_is_no_verdict_and_its_engines_are_ended(loading, capsys):
    loading.supervisor.close()
    until(lambda: loading.quits)
    assert loading.to_worker[-1] == messages.Dismiss()
    assert exit_status(loading) == Exit.NOT_MEASURED
    assert "migload report" in capsys.readouterr().err


def test_signals_ask_once_for_a_stop_and_wait_for_the_records(loading):
    handlers = [gevent.spawn(handler) for handler in loading.signals.values()]
    until(lambda: len(loading.supervisor.heard) > 1)
    loading.from_worker(batch(10))
    assert loading.supervisor.heard[1:] == [messages.Halt(planned=False), batch(10)]
    assert [handler.ready() for handler in handlers] == [False] * 3
    loading.supervisor.say(messages.Done(Exit.INTERRUPTED))
    gevent.joinall(handlers)
    assert exit_status(loading) == Exit.INTERRUPTED


@pytest.mark.parametrize(("tick", "planned"), [(None, True), ((1, 1), False)])
def test_only_the_end_of_a_load_shape_is_a_planned_stop(loading, tick, planned):
    loading.env.shape_class = SimpleNamespace(tick=lambda: tick)
    gevent.spawn(loading.env.events.test_stopping.fire, environment=loading.env)
    until(lambda: len(loading.supervisor.heard) > 1)
    assert loading.supervisor.heard[-1] == messages.Halt(planned)


def test_a_new_rate_scale_reaches_the_workers_and_the_supervisor(loading):
    loading.env.parsed_options.rate_scale = 3.0
    until(lambda: messages.Rescale(3.0, 1.0) in loading.supervisor.heard)
    assert loading.to_worker[-1] == messages.Rescale(3.0, 1.0)


def test_a_long_test_keeps_an_even_history_of_bounded_size(loading, monkeypatch):
    monkeypatch.setattr("migload.swarm.relay._MOST_REMEMBERED", 4)
    monkeypatch.setattr(loading.env, "web_ui", mock.Mock())
    for second in range(11):
        loading.supervisor.say(messages.RunStatus("measuring", elapsed_s=second))
    until(lambda: loading.relay.status.elapsed_s == 10)
    assert [status.elapsed_s for status in loading.relay.history] == [0, 4, 8]


def test_only_the_flags_that_were_given_are_passed_on():
    options = environment("--model", "m", "--rate-scale", "0", "--yes", "-u", "4").parsed_options
    flags = run_flags(options, "h:1", None)
    given = {"model": "m", "rate_scale": 0, "yes": True, "users": 4, "host": "h:1"}
    assert {name: flags[name] for name in given} == given
    assert not flags.keys() & {"scenario", "duration", "rate"}


@pytest.fixture
def master():
    """A pool of two workers. The clock of the second is an hour ahead."""
    clients = {name: SimpleNamespace(id=name, state="ready") for name in ("a", "b")}
    runner = mock.Mock(MasterRunner, clients=SimpleNamespace(all=clients.values(), get=clients.get))
    made = SimpleNamespace(clients=clients, sent={"a": [], "b": []}, reported=[])

    def deliver(_, packed, client):
        if isinstance(message := unpack(packed), messages.ClockReading):
            ahead_ns = 3600 * 10**9 * (client == "b")
            made.pool.from_worker(replace(message, worker_ns=time.monotonic_ns() + ahead_ns))
        else:
            made.sent[client].append(message)

    runner.send_message = deliver
    made.pool = WorkerPool(runner, made.reported.append)
    made.pool.prepare(PREPARE)
    return made


def test_workers_are_numbered_and_start_together_on_their_own_clocks(master):
    master.pool.start(0)
    orders, starts = zip(*master.sent.values(), strict=True)
    assert [(order.worker, order.workers) for order in orders] == [(0, 2), (1, 2)]
    assert [round(start.origin_ns / 1e9) for start in starts] == [0, 3600]


def test_the_pool_is_ready_when_its_last_worker_is(master):
    master.pool.from_worker(messages.EngineReady(1))
    assert master.reported == []
    master.pool.from_worker(messages.EngineReady(0))
    assert master.reported == [messages.AllReady(2)]


def test_a_lost_worker_is_reported_once_and_its_late_records_still_count(master):
    master.clients["b"].state = STATE_MISSING
    master.pool.check()
    master.pool.check()
    master.pool.from_worker(batch(5, worker=1))
    assert master.reported == [messages.Failed(1, "b quit or went silent"), batch(5, worker=1)]
    master.pool.broadcast(messages.Dismiss())
    assert [messages.Dismiss() in sent for sent in master.sent.values()] == [True, False]
