"""Each test fails if Locust changes something that `swarm/patches.py` relies on."""

import inspect
import logging
from types import SimpleNamespace

import gevent
import locust.main
import pytest
from locust.runners import WorkerRunner
from locust.stats import RequestStats, StatsCSVFileWriter
from locust.web import WebUI

from migload.swarm import patches
from migload.swarm.options import add_options
from support.locusts import environment, until


@pytest.fixture
def env():
    made = environment("-t", "90")
    yield made
    made.runner.greenlet.kill()


@pytest.fixture
def browser(env, monkeypatch):
    monkeypatch.setattr("sys.argv", ["locust"])
    env.web_ui = WebUI(env, "127.0.0.1", 0, delayed_start=True)
    return env.web_ui.app.test_client()


def test_locust_parses_its_options_with_the_method_that_is_wrapped(env):
    assert "options = parser.parse_args()" in inspect.getsource(locust.main.main)
    assert env.parsed_options.web_host == "127.0.0.1"


def test_locust_keeps_no_timer_of_its_own(env, browser, monkeypatch, caplog):
    assert 'logger.info("No run time limit' in inspect.getsource(locust.main.main)
    monkeypatch.setattr(env.runner, "start", lambda *_, **__: None)
    kept = []
    patches.take_run_time(env, kept.append)
    answer = browser.post("/swarm", data={"user_count": 1, "spawn_rate": 1, "run_time": "2m"}).get_json()
    assert (answer["success"], answer.get("run_time"), env.parsed_options.run_time) == (True, None, None)
    assert kept == ["90s", "2m"]
    with caplog.at_level(logging.INFO):
        logging.getLogger(locust.main.__name__).info("No run time limit set")
    assert not caplog.records


def test_a_form_is_refused_before_locust_stores_it_and_stop_is_heard_with_no_users(env, browser):
    stops = []
    patches.guard_buttons(
        env.web_ui, lambda form: ("host", "No.") * bool(form["host"]), lambda: stops.append(1)
    )
    answer = browser.post("/swarm", data={"user_count": 1, "spawn_rate": 1, "host": "h"}).get_json()
    assert (answer, env.host) == ({"success": False, "field": "host", "message": "No."}, None)
    assert browser.post("/swarm?check", data={"user_count": 7, "host": " "}).get_json() == {"success": True}
    assert env.parsed_options.num_users is None
    browser.post("/stop")
    assert stops == [1]


def test_the_form_is_filled_from_the_template_arguments_that_are_kept_current(env, browser, monkeypatch):
    monkeypatch.setattr(locust.events.init_command_line_parser, "_handlers", [add_options])
    patches.keep_page_current(env.web_ui, lambda: {"rate": "77", "run_time": "9m"})
    page = browser.get("/").data
    assert b'"default_value": "77"' in page and b'"run_time": "9m"' in page


def test_the_spawning_that_a_form_began_can_be_ended(env, browser, monkeypatch):
    began = []
    monkeypatch.setattr(env.runner, "start", lambda *_: (began.append(gevent.getcurrent()), gevent.sleep(60)))
    browser.post("/swarm", data={"user_count": 1, "spawn_rate": 1})
    until(lambda: began)
    patches.end_spawning(env.web_ui, None)
    assert began[0].dead


def test_locust_caches_its_statistics_until_they_are_forgotten(env, browser):
    browser.get("/stats/requests")
    env.stats.log_request("gRPC", "m", 1, 0)
    patches.forget_cached_statistics(env.web_ui)
    assert browser.get("/stats/requests").get_json()["stats"][0]["num_requests"] == 1


def test_the_csv_writer_ends_before_locust_closes_its_files(env, tmp_path, monkeypatch):
    source = inspect.getsource(locust.main.main)
    assert source.index("events.init.fire") < source.index("gevent.spawn(stats_csv_writer.stats_writer)")
    assert source.index("events.quit.fire") < source.index("stats_csv_writer.close_files()")
    monkeypatch.setattr(StatsCSVFileWriter, "stats_writer", StatsCSVFileWriter.stats_writer)
    patches.end_csv_writer_on_quit(env)
    writer = StatsCSVFileWriter(env, [0.5], str(tmp_path / "locust"))
    writing = gevent.spawn(writer.stats_writer)
    gevent.sleep(0)
    assert not writing.dead
    env.events.quit.fire(exit_code=0)
    writer.close_files()
    assert writing.dead and writing.successful()


def test_a_worker_times_its_master_by_the_attribute_that_is_cleared(env, monkeypatch):
    source = " ".join(inspect.getsource(WorkerRunner).split())
    assert "if self.last_heartbeat_timestamp and self.last_heartbeat_timestamp < time.time()" in source
    assert "self.last_heartbeat_timestamp = time.time() self.environment.events.heartbeat_received" in source
    monkeypatch.setattr(patches, "MASTER_HEARTBEAT_TIMEOUT", 0.01)
    quits = []
    runner = SimpleNamespace(last_heartbeat_timestamp=1.0, quit=lambda: quits.append(True))
    patches.time_heartbeats_monotonically(SimpleNamespace(runner=runner, events=env.events))
    env.events.heartbeat_received.fire()
    assert runner.last_heartbeat_timestamp is None
    until(lambda: quits)


def test_locust_has_one_request_listener_of_its_own(env):
    assert not patches.has_request_listeners(env)
    env.events.request.add_listener(lambda **_: None)
    assert patches.has_request_listeners(env)


def test_a_batch_is_logged_as_its_requests_would_be_one_by_one(monkeypatch):
    latencies_ms, done_s = [3.0, 3.0, 147.0, 2345.0], [100.2, 100.7, 101.5, 103.0]
    at_once, singly, now_s = RequestStats(), RequestStats(), [100.0]
    monkeypatch.setattr(locust.stats, "time", SimpleNamespace(time=lambda: now_s[0]))
    at_once.reset_all(), singly.reset_all()
    patches.log_requests(at_once, "gRPC", "m", latencies_ms, done_s)
    singly.get("m", "gRPC")
    for latency_ms, now_s[0] in zip(latencies_ms, done_s, strict=True):
        singly.log_request("gRPC", "m", latency_ms, 0)
    assert at_once.get("m", "gRPC").serialize() == singly.get("m", "gRPC").serialize()
    assert at_once.total.serialize() == singly.total.serialize()


def test_restarted_statistics_keep_their_charts_and_count_from_the_given_time():
    stats = RequestStats()
    stats.log_request("gRPC", "m", 900, 0)
    stats.history.append("a point")
    patches.restart_statistics(stats, [("gRPC", "m")], start_s=100.0)
    patches.log_requests(stats, "gRPC", "m", [1.0] * 4, [100.5, 101.0, 101.5, 102.0])
    assert (stats.history, stats.total.total_rps, stats.get("m", "gRPC").total_rps) == (["a point"], 2, 2)


def test_the_page_and_its_statistics_are_where_they_are_extended(env, browser):
    patches.extend_web_ui(env.web_ui, "./ours.js", lambda stats: {"seen": stats["state"]})
    assert b'src="./ours.js"></script></body>' in browser.get("/").data
    assert browser.get("/stats/requests").get_json() == {"seen": "ready"}
