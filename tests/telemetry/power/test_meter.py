"""Power from the meter to the run's figures."""

import codecs
import http.server
import itertools
import json
import os
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload.common.errors import BadInput
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.power import collect_power
from migload.results.power_file import merge_log, seal_power
from migload.scenario.servers import PowerSpec
from migload.telemetry.power.dcgm import DcgmSource, parse_dcgm
from migload.telemetry.power.meter import LOG_NAME, PowerMeter
from migload.telemetry.power.smi import read_smi_log
from support.nvml import uuid

START = datetime(2026, 3, 5, 14, 30, tzinfo=UTC)


def manifest_of(**fields):
    return Manifest(**{"scenario": {}, "clock_origin_ns": 0, "started_at": START.isoformat()} | fields)


def figures(folder, start_s, end_s, *, spec=None, busy_s=None, **fields):
    manifest = manifest_of(**fields)
    seal_power(folder, manifest, spec)
    return collect_power(folder, manifest, start_s, end_s, 100, busy_s or {}, np.linspace(start_s, end_s, 5))


def record(folder, gpus=(0,), seconds=0.4, spec=None, during=None):
    """Record for a while, and give the figures and the meter's warnings."""
    with PowerMeter.open(spec, gpus, list) as meter:
        with meter.record(folder):
            start_s = time.monotonic()
            during() if during else time.sleep(seconds)
            end_s = time.monotonic()
        return figures(folder, start_s, end_s), meter.take_warnings()


def write_log(folder, times_s, **columns):
    rows = (
        {"time_ns": round(t * 1e9), "gpu": "GPU-a", "source": "nvml"} | {k: f(t) for k, f in columns.items()}
        for t in times_s
    )
    (folder / LOG_NAME).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.slow
def test_a_known_curve_gives_the_known_energy_by_counter_and_by_samples(make_host, tmp_path):
    host = make_host("a100-80gb", "h100-80gb")
    for gpu in host.gpus:
        gpu.base_w, gpu.swing_w, gpu.period_s = 250, 100, 3
    host.gpus[1].has_counter = host.gpus[1].has_instant = 0
    with PowerMeter.open(None, [0, 1], list) as meter, meter.record(tmp_path):
        start_s = time.monotonic() + 0.5
        time.sleep(5.5)
    end_s = start_s + 4.5
    power = figures(tmp_path, start_s, end_s).power
    truth_j = host.gpu.energy_j(start_s, end_s)
    assert [(gpu.method, gpu.energy_j) for gpu in power.gpus.values()] == [
        ("counter", pytest.approx(truth_j, rel=0.01)),
        ("integrated", pytest.approx(truth_j, rel=0.01)),
    ]
    assert power.j_per_good_request == pytest.approx(2 * truth_j / 100, rel=0.01)


@pytest.mark.slow
def test_slices_of_one_gpu_are_one_meter_with_activity_tenants_and_throttling(make_host, tmp_path):
    host = make_host("h100-80gb", "h100-80gb")
    host.gpu.cut(at0="3g.40gb", at4="3g.40gb")
    host.gpu.run(os.getppid(), start=4)
    host.gpu.run(os.getpid(), start=0)
    host.gpu.clock_events, host.gpu.has_counter, host.state.root = 0x40, 0, 0
    result, warnings = record(tmp_path, [uuid(0, 0), uuid(0, 4), 0], seconds=1.3)
    assert (list(result.power.gpus), result.power.mean_w) == ([uuid(0)], pytest.approx(80))
    gpu = result.power.gpus[uuid(0)]
    assert (gpu.metrics["instance4_sm_active"], gpu.metrics["instance11_sm_active"]) == (0.54, 0.61)
    assert (gpu.metrics["sm_clock_mhz"], gpu.metrics["memory_used_mib"]) == (1410, 24)
    assert "gpu_utilisation" not in gpu.metrics
    assert gpu.throttled_share == 1
    assert "throttled by heat" in result.warnings[0]
    assert result.warnings[0].code == "thermal_throttle"
    assert f"pid {os.getppid()}" in warnings[0]
    assert f"pid {os.getpid()}" not in warnings[0]
    assert host.state.buffers == 0


def test_nvml_failing_half_way_keeps_the_first_half_and_gives_no_total(host, tmp_path):
    def fail():
        time.sleep(0.5)
        host.gpu.read_error = 15
        time.sleep(0.5)

    result, warnings = record(tmp_path, during=fail)
    assert result.power is None
    assert "cover only" in result.absent
    assert result.watts[uuid(0)][0] == pytest.approx(80, rel=0.5)
    assert result.watts[uuid(0)][-1] is None
    assert "GPU is lost" in warnings[0]


@pytest.mark.slow
def test_a_counter_reset_and_a_step_of_the_wall_clock_change_nothing(host, tmp_path, monkeypatch):
    def upset():
        time.sleep(0.8)
        host.gpu.reset_counter()
        monkeypatch.setattr(time, "time", lambda real=time.time: real() - 3600)
        time.sleep(0.8)

    result, _ = record(tmp_path, during=upset)
    assert result.power.mean_w == pytest.approx(80, rel=0.1)
    assert "was reset" in result.warnings[0]


def test_without_a_reading_power_is_absent_with_its_reason(host, tmp_path):
    assert "name its GPU" in PowerMeter.open(None, [], list).absent
    with pytest.raises(BadInput, match="'3' is not a GPU"):
        PowerMeter.open(None, [3], list)
    host.gpu.has_power = host.gpu.has_counter = 0
    with PowerMeter.open(None, [0], list) as meter, meter.record(tmp_path), meter.window() as window:
        assert (meter.idle_w(60), meter.latest_w()) == (None, None)
    assert window.mean_w is None
    assert "does not report its power" in figures(tmp_path, 0, 1, power_absent=meter.absent).absent


def test_the_meter_gives_idle_and_live_watts(host):
    host.gpu.has_counter = 0
    with PowerMeter.open(PowerSpec(source="nvml"), [], list) as meter:
        assert (meter.idle_w(0.15), meter.latest_w()) == (pytest.approx(80), 80)


@given(st.floats(0, 1), st.floats(1, 3))
def test_the_counters_steps_do_not_blur_a_short_window(tmp_path, phase_s, start_s):
    times_s = phase_s + np.arange(80) * 0.11
    write_log(tmp_path, times_s, power_w=lambda t: 280.0, energy_j=lambda t: 300 * (t * 10 // 1) / 10)
    assert figures(tmp_path, start_s + 1, start_s + 4).power.energy_j == pytest.approx(900, rel=0.01)


def test_a_counter_bridges_a_gap_and_samples_do_not(tmp_path):
    times_s = [*np.arange(0, 4, 0.5), *np.arange(9, 12, 0.5)]
    write_log(tmp_path, times_s, power_w=lambda t: 100.0, energy_j=lambda t: 100 * t)
    assert figures(tmp_path, 1, 11).power.energy_j == pytest.approx(1000)
    write_log(tmp_path, times_s, power_w=lambda t: 100.0, energy_j=lambda t: 7.0)
    assert figures(tmp_path, 1, 11).power is None
    assert figures(tmp_path, 1, 3).power.gpus["GPU-a"].method == "integrated"


def test_a_torn_log_is_sealed_on_the_records_clock_and_sealing_again_changes_nothing(tmp_path):
    write_log(tmp_path, range(100, 111), power_w=lambda t: 50)
    lines = (tmp_path / LOG_NAME).read_text().splitlines(keepends=True)
    lines[4], lines[-1] = lines[4][:20], lines[-1][:30]
    (tmp_path / LOG_NAME).write_text("".join(lines))
    for _ in range(2):
        assert figures(tmp_path, 0, 9, clock_origin_ns=100 * 10**9).power.energy_j == 450
    assert pq.read_table(tmp_path / "power.parquet")["time_ns"][1].as_py() == 10**9


def test_slices_share_idle_power_by_size_and_the_rest_by_work(tmp_path):
    write_log(tmp_path, range(11), power_w=lambda t: 170)
    endpoints = [
        EndpointInfo(name="big", slice="4g.40gb", start=0, gpu="GPU-a"),
        EndpointInfo(name="small", slice="3g.40gb", start=4, gpu="GPU-a"),
        EndpointInfo(name="elsewhere"),
    ]
    power = figures(tmp_path, 0, 10, endpoints=endpoints, idle_w=70, busy_s={"small": 5}).power
    assert power.estimated_w_by_endpoint == {"big": pytest.approx(40), "small": pytest.approx(130)}
    endpoints[1] = EndpointInfo(name="router", behind=[{"url": "a:1", "gpu": "GPU-a"}])
    assert figures(tmp_path, 0, 10, endpoints=endpoints, idle_w=70).power.estimated_w_by_endpoint == {}


@contextmanager
def exporter(page):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(page().encode())

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield PowerSpec(source="dcgm", url=f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def instance_rows():
    lines = ["# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter"]
    for gpu, watts in enumerate((300, 90)):
        for instance in range(7):
            labels = f'{{gpu="{gpu}",UUID="GPU-{gpu}",GPU_I_ID="{instance}",hostname="h"}}'
            lines.append(f"DCGM_FI_DEV_POWER_USAGE{labels} {watts}")
            lines.append(f"DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{labels} 5000")
            lines.append(f"DCGM_FI_DEV_GPU_TEMP{labels} 2147483634")
    return "\n".join(lines) + "\n"


def test_dcgm_rows_that_repeat_the_board_are_not_added_up(tmp_path):
    assert parse_dcgm(instance_rows())[0] == {"gpu": "GPU-0", "gpu_index": 0, "power_w": 300, "energy_j": 5}
    with exporter(instance_rows) as spec:
        result, _ = record(tmp_path, [0], seconds=0.05, spec=spec)
        with pytest.raises(BadInput, match="several GPUs"):
            PowerMeter.open(spec, [], list)
        assert PowerMeter.open(spec, ["GPU-1"], list).idle_w(0.01) is None
    assert result.watts == {"GPU-0": pytest.approx([300] * 4)}
    assert result.power is None and "-c 1000" in result.absent
    assert "Cannot reach" in PowerMeter.open(spec, [0], list).absent


def test_an_address_that_leads_to_any_nodes_exporter_is_refused(monkeypatch):
    pages = itertools.cycle([instance_rows()] * 5 + [instance_rows().replace("GPU-", "GPU-b")])
    with exporter(lambda: next(pages)) as spec, pytest.raises(BadInput, match="several nodes"):
        PowerMeter.open(spec, [0], list)
    monkeypatch.setattr(DcgmSource, "_scrape", lambda _: parse_dcgm(instance_rows()))
    service = PowerSpec(source="dcgm", url="http://exporter.gpu-operator.svc.invalid:9400")
    with pytest.raises(BadInput, match="by UUID"):
        PowerMeter.open(service, [0], list)
    assert PowerMeter.open(service, ["GPU-1"], list).absent is None


@pytest.mark.parametrize(
    ("slices", "who", "shared"),
    [
        (["1g.10gb"], "job", True),
        (["3g.40gb", "3g.40gb"], "job", True),
        (["3g.40gb", "3g.40gb"], "user", False),
        (["7g.80gb"], "job", False),
        (["1g.10gb"], "root", False),
    ],
)
def test_energy_is_ours_only_if_no_neighbour_can_be_hidden(host, tmp_path, slices, who, shared):
    host.gpu.cut(**{f"at{4 * at}": name for at, name in enumerate(slices)})
    host.state.root = who == "root"
    if who == "job":
        host.give(0)
    with PowerMeter.open(None, [0], list) as meter:
        for _ in range(2):
            with meter.record(tmp_path):
                manifest = manifest_of()
            manifest.warn(meter.take_warnings())
            assert (meter.shared, manifest.warning_codes) == (shared, ["shared_gpu"] * shared)


def test_nvidias_dcgm_sample_gives_the_boards_power(shared_data):
    (board,) = parse_dcgm((shared_data / "nvidia" / "dcgm-exporter-a100-mig.prom").read_text())
    assert (board["power_w"], board["instance13_engine_active"]) == pytest.approx((409.692, 0.995687))


@pytest.mark.parametrize(("refresh_s", "mean_w"), [(30, None), (1, pytest.approx(200))])
def test_the_exporters_default_pace_gives_no_power_for_a_minute(tmp_path, refresh_s, mean_w):
    columns = {"power_w": lambda t: 200, "energy_j": lambda t: 200 * (t // refresh_s * refresh_s)}
    write_log(tmp_path, np.arange(0, 70, 0.5), source=lambda t: "dcgm", **columns)
    result = figures(tmp_path, 5, 65)
    assert (result.power and result.power.mean_w, bool(result.warnings)) == (mean_w, mean_w is None)


def test_other_peoples_energy_is_not_booked_to_our_requests(tmp_path):
    write_log(tmp_path, np.arange(0, 12, 0.5), power_w=lambda t: 200)
    endpoints = [{"name": "a", "gpu": "GPU-a", "slice": "1g.10gb"}]
    power = figures(tmp_path, 1, 11, warning_codes=["shared_gpu"], endpoints=endpoints).power
    assert (power.mean_w, power.j_per_good_request) == (pytest.approx(200), None)
    assert power.estimated_w_by_endpoint == {}


@pytest.mark.parametrize(("other", "each_j"), [(0.0, pytest.approx(20)), (0.5, None)])
def test_an_exporter_shows_a_neighbour_on_another_slice(tmp_path, other, each_j):
    columns = {"instance1_engine_active": lambda t: 0.9, "instance2_engine_active": lambda t: other}
    write_log(tmp_path, np.arange(0, 12, 0.5), source=lambda t: "dcgm", power_w=lambda t: 194 + t, **columns)
    result = figures(tmp_path, 1, 11, endpoints=[{"name": "a", "gpu": "GPU-a", "slice": "1g.10gb"}])
    assert (result.power.j_per_good_request, len(result.warnings)) == (each_j, each_j is None)


@pytest.mark.parametrize("page", ["<html><p>hello</p></html>", "nv_inference_count 3\n"])
def test_another_page_than_dcgms_is_named_as_such(page):
    with exporter(lambda: page) as spec:
        assert "Check" in PowerMeter.open(spec, [], list).absent


def smi_log(stamp="%Y/%m/%d %H:%M:%S.%f"):
    """Ten seconds in which GPU 1 climbs from 100.5 to 200.5 W, logged an hour east of UTC."""
    lines = ["timestamp, index, power.draw [W], clocks.current.sm [MHz], utilization.gpu [%]"]
    for step in range(21):
        moment = (START + timedelta(hours=1, seconds=step / 2)).strftime(stamp)[:-3]
        lines.append(f"{moment}, 0, 55.00 W, 210 MHz, 0 %")
        lines.append(f"{moment}, 1, {100.5 + 5 * step:.2f} W, 1410 MHz, [N/A]")
    return "\n".join(lines) + "\n"


def merged(tmp_path, content, timezone="Europe/Berlin", gpus=(1,)):
    log = tmp_path / "smi.csv"
    if content is not None:
        log.write_bytes(content.encode() if isinstance(content, str) else content)
    spec = PowerSpec(source="nvidia-smi", file=log, timezone=timezone, gpus=gpus)
    return figures(tmp_path, 0, 10, spec=spec, duration_s=10)


@pytest.mark.parametrize(
    "content",
    [
        smi_log(),
        codecs.BOM_UTF8 + smi_log().replace("\n", "\r\n\r\n").encode(),
        smi_log().upper().encode("utf-16"),
        smi_log().replace(", ", ";").replace(".50 W", ",50 W").replace(".00 W", ",00 W"),
        "Power of the night run\n\n" + smi_log("%Y-%m-%dT%H:%M:%S.%f"),
        smi_log() + "2026/03/05 15:30:10.500, 1, 2",
        smi_log().replace(
            "\n2026/03/05 15:30:04.000, 0", f"\n{smi_log().splitlines()[0]}\n2026/03/05 15:30:04.000, 0"
        ),
    ],
    ids=["plain", "windows", "utf-16", "decimal commas", "title and iso dates", "torn", "repeated header"],
)
def test_an_nvidia_smi_log_is_merged_however_it_was_saved(tmp_path, content):
    result = merged(tmp_path, content)
    assert (result.absent, result.warnings) == (None, [])
    assert (result.power.source, result.power.energy_j) == ("nvidia-smi", pytest.approx(1505))
    assert result.power.gpus["1"].metrics == {"sm_clock_mhz": 1410}


@pytest.mark.parametrize(
    ("content", "options", "reason"),
    [
        (smi_log(), {"timezone": "UTC"}, "1.0 h after the start"),
        (smi_log(), {"gpus": ()}, "several GPUs"),
        (smi_log().replace(", index", ", count"), {}, "seems to hold several GPUs"),
        (smi_log().replace("15:30:07", "15:30:01"), {}, "line 31: the clock steps back"),
        (smi_log().replace("[W]", "[mW]"), {}, "must be in W"),
        (smi_log().replace("power.draw", "power.limit"), {}, "needs a header with"),
    ],
)
def test_a_log_that_could_be_misread_leaves_power_null_with_the_cause(tmp_path, content, options, reason):
    result = merged(tmp_path, content, **options)
    assert result.power is None
    assert reason in result.absent


def test_a_log_may_come_after_the_run_and_go_after_the_merge(tmp_path):
    assert "Cannot read" in merged(tmp_path, None).absent
    assert merged(tmp_path, smi_log(), timezone="+01:00").power
    (tmp_path / "smi.csv").unlink()
    assert merged(tmp_path, None).power.energy_j == pytest.approx(1505)


def test_a_log_does_not_replace_a_runs_own_samples(tmp_path):
    write_log(tmp_path, range(11), power_w=lambda t: 50)
    figures(tmp_path, 0, 10)
    with pytest.raises(BadInput, match="has power from nvml"):
        merge_log(tmp_path, manifest_of(), tmp_path / "smi.csv", None, [])


def test_a_step_of_the_wall_clock_puts_a_log_in_doubt(tmp_path, monkeypatch):
    spec = PowerSpec(source="nvidia-smi", file=tmp_path / "smi.csv")
    with PowerMeter.open(spec, [], list) as meter, meter.record(tmp_path):
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 30)
    assert "stepped by +30.0 s" in meter.take_warnings()[0]


def test_nvidias_real_logs_are_read_or_refused(shared_data, tmp_path):
    folder = shared_data / "nvidia"
    rows = [
        line.split(", ") for line in (folder / "nvidia-smi-power-a100-step.csv").read_text().splitlines()[1:]
    ]
    table = read_smi_log(folder / "nvidia-smi-power-a100-step.csv", "UTC", [])
    assert table["power_w"].to_pylist() == [float(row[-1]) for row in rows]
    assert table["time_ns"][0].as_py() == 1689329426_905_000_000
    for capture in folder.glob("nvidia-smi-h?00-*.txt"):
        with pytest.raises(BadInput, match="screen output"):
            read_smi_log(capture, None, [])
        lines = capture.read_text().splitlines()
        at = next(number for number, line in enumerate(lines) if line.startswith("timestamp"))
        (tmp_path / "query.csv").write_text("\n".join(lines[at : at + 2]) + "\n")
        (row,) = read_smi_log(tmp_path / "query.csv", None, [0]).to_pylist()
        assert 60 < row["power_w"] < 130
        assert "gpu_utilisation" not in row
    for other in [*folder.glob("*.yaml"), *folder.glob("*.prom")]:
        with pytest.raises(BadInput, match=other.name):
            read_smi_log(other, None, [])
