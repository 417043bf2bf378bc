"""Every place where migload reaches past Locust's public hooks. tests/swarm/test_patches.py guards each."""

import json
import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import gevent
import gevent.event
from flask import Response, jsonify, request
from locust import stats as locust_stats
from locust.rpc.zmqrpc import BaseSocket
from locust.runners import MASTER_HEARTBEAT_TIMEOUT
from werkzeug.datastructures import ImmutableMultiDict

Json = dict[str, Any]

_create_socket: Any = BaseSocket.__init__


def after_parsing(parser: Any, adjust: Callable[[Namespace], Namespace]) -> None:
    """Locust binds its ports before any event shows the options, so they are adjusted as they are parsed."""
    parse = parser.parse_args
    parser.parse_args = lambda *args, **keywords: adjust(parse(*args, **keywords))


def adjust_sockets(adjust: Callable[[Any], None]) -> None:
    """Hand `adjust` each ZeroMQ socket between the master and a worker, before it binds or connects."""

    def create(self: Any, *args: Any) -> None:
        _create_socket(self, *args)
        adjust(self.socket)

    BaseSocket.__init__ = create  # type: ignore[method-assign]


def take_run_time(environment: Any, keep: Callable[[str | None], None]) -> None:
    """Hand -t and the web form's run time to `keep`. Locust's own timer would count start-up and warm-up."""
    options = environment.parsed_options
    if options.run_time:
        keep(f"{options.run_time}s")
    options.run_time = None
    logging.getLogger("locust.main").addFilter(lambda record: "No run time limit" not in str(record.msg))

    def from_form() -> None:
        if request.endpoint == "locust.swarm" and "run_time" in request.form:
            keep(request.form["run_time"] or None)
            kept = [item for item in request.form.items(multi=True) if item[0] != "run_time"]
            request.form = ImmutableMultiDict(kept)

    if environment.web_ui:
        environment.web_ui.app.before_request(from_form)


def guard_buttons(
    web_ui: Any, refuse: Callable[[Mapping[str, str]], tuple[str, str] | None], on_stop: Callable[[], None]
) -> None:
    """Look at the form before Locust stores it, and hear of Stop, which Locust ignores until it spawns.

    `refuse` gives a field and a message. With `?check`, a form that passes goes no further.
    """

    def before() -> Response | None:
        if request.endpoint == "locust.stop":
            on_stop()
            return None
        fields = request.form.items(multi=True)
        request.form = ImmutableMultiDict([(name, text.strip()) for name, text in fields])
        if refusal := refuse(request.form):
            return jsonify(success=False, field=refusal[0], message=refusal[1])
        return jsonify(success=True) if "check" in request.args else None

    web_ui.app.before_request(lambda: web_ui.auth_required_if_enabled(before)() if _is_button() else None)


def keep_page_current(web_ui: Any, settings: Callable[[], Json]) -> None:
    """Locust would fill a page that loads from its command line, and from any host that it once had."""
    update = web_ui.update_template_args

    def with_current_values() -> None:
        update()
        current, arguments = settings(), web_ui.template_args
        for name, option in arguments["extra_options"].items():
            option["default_value"] = current.pop(name, getattr(web_ui.environment.parsed_options, name))
        arguments |= current | {"missing_host_warning": False}

    web_ui.update_template_args = with_current_values


def end_spawning(web_ui: Any, first: gevent.Greenlet) -> None:
    """A master that is stopped goes on spawning, and then runs again. `first` began the test."""
    gevent.killall([greenlet for greenlet in (first, web_ui._swarm_greenlet) if greenlet])


def forget_cached_statistics(web_ui: Any) -> None:
    """Or the page's last look at a test could be up to two seconds old."""
    web_ui.app.view_functions["locust.request_stats"].clear_cache()


def _is_button() -> bool:
    return request.endpoint in ("locust.swarm", "locust.stop")


def end_csv_writer_on_quit(environment: Any) -> None:
    """Locust closes its CSV files and leaves their writer running, to fail if the exit takes a moment."""
    write = locust_stats.StatsCSVFileWriter.stats_writer

    def write_until_quit(writer: Any) -> None:
        greenlet: Any = gevent.getcurrent()
        environment.events.quit.add_listener(lambda **_: greenlet.kill())
        write(writer)

    locust_stats.StatsCSVFileWriter.stats_writer = write_until_quit  # type: ignore[method-assign,assignment]


def time_heartbeats_monotonically(environment: Any) -> None:
    """Locust times its master's silence by the wall clock, so a step of that clock makes a worker quit."""
    runner, heard = environment.runner, gevent.event.Event()

    def on_heartbeat(**_: Any) -> None:
        runner.last_heartbeat_timestamp = None
        heard.set()

    def quit_when_silent() -> None:
        while heard.wait(MASTER_HEARTBEAT_TIMEOUT):
            heard.clear()
        logging.error("The master has been silent for %s s.", MASTER_HEARTBEAT_TIMEOUT)
        runner.quit()

    environment.events.heartbeat_received.add_listener(on_heartbeat)
    gevent.spawn(quit_when_silent)


def has_request_listeners(environment: Any) -> bool:
    """Whether anything listens to `request` events, besides Locust's own statistics."""
    return len(environment.events.request._handlers) > 1


def restart_statistics(stats: Any, labels: list[tuple[str, str]], start_s: float) -> None:
    """Empty the tables and count their rates from `start_s`. The charts keep their history."""
    history = stats.history
    stats.reset_all()
    stats.history = history
    for entry in (stats.total, *(stats.get(name, method) for method, name in labels)):
        entry.start_time = start_s


def log_requests(stats: Any, method: str, name: str, latencies_ms: list[float], done_s: list[float]) -> None:
    """What `stats.log_request` would do for each of these requests, in one step."""
    entry: Any = locust_stats.StatsEntry(stats, name, method)
    entry.num_requests = len(latencies_ms)
    entry.total_response_time = sum(latencies_ms)
    entry.min_response_time = min(latencies_ms)
    entry.max_response_time = max(latencies_ms)
    entry.last_request_timestamp = max(done_s)
    entry.num_reqs_per_sec = Counter(map(int, done_s))
    for latency_ms, count in Counter(map(round, latencies_ms)).items():
        entry.response_times[locust_stats.bucket_response_time(latency_ms)] += count
    stats.get(name, method).extend(entry)
    stats.total.extend(entry)


def extend_web_ui(web_ui: Any, script_url: str, extend_stats: Callable[[Json], Json]) -> None:
    """Add a script to Locust's page, and pass the statistics that the page polls through `extend_stats`."""

    def rewrite(response: Response) -> Response:
        if response.status_code == 200 and request.endpoint == "locust.index":
            tag = f'<script type="module" src="{script_url}"></script>'.encode()
            response.set_data(response.get_data().replace(b"</body>", tag + b"</body>"))
        elif response.status_code == 200 and request.path.endswith("/stats/requests"):
            response.set_data(json.dumps(extend_stats(response.get_json())))
        return response

    web_ui.app.after_request(rewrite)
