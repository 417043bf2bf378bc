import pytest

from migload.cli.run_flags import read_scenario
from migload.common.errors import BadInput
from migload.load.schedules.schedule import check_size, mean_rate, on_its_own
from migload.run.flags import RunFlags
from migload.scenario.files import build_scenario, scenario_content
from support.scenarios import write_scenario

EMBED = {"model": "embed", "rate": 10}
RERANK = {"model": "rerank", "after": "embed", "slo": {"p99": "150ms", "end_to_end": {"p99": "8s"}}}
CHAT = {"model": "chat", "after": "embed", "slo": {"end_to_end": {"ttft": {"p95": "800ms"}, "p99": "9s"}}}


def test_a_chain_is_stored_and_scaled_by_its_first_step():
    scenario = build_scenario({"workloads": [RERANK, EMBED], "warmup": 0})
    assert build_scenario(scenario_content(scenario)).workloads == scenario.workloads
    assert (str(scenario.workloads[0].headline), scenario.timeout) == ("end_to_end p99 <= 8s", 16)
    assert check_size(scenario.scaled(3), 10) == pytest.approx(2 * 30 * 10)


@pytest.mark.parametrize(
    ("workloads", "message"),
    [
        ([EMBED, RERANK | {"after": "embedd"}], "no workload has that name. Did you mean 'embed'"),
        ([EMBED | {"name": "search"}, RERANK], "Name one that calls this model: 'search'"),
        ([EMBED, RERANK | {"rate": 5}], "'rate' and 'after' both set the load"),
        ([EMBED, RERANK | {"arrivals": "constant"}], "Give 'arrivals' to the first step"),
        ([EMBED | {"slo": "end_to_end.p99=1s"}, RERANK], "Move it to the last step"),
        ([EMBED | {"share": "5%"}], "'share' is of the requests that reach a later step"),
        ([EMBED, RERANK | {"share": "0%"}], "must be above 0"),
        ([EMBED, RERANK | {"share": 60}], "write 60%"),
        ([EMBED, RERANK | {"after": ["embed", "embed"]}], "names a workload twice"),
        (
            [EMBED, {"model": "other", "rate": 1}, RERANK | {"after": ["embed", "other"]}],
            "'embed' and 'other' each have traffic of their own",
        ),
        ([EMBED, CHAT | {"turns": 2}], "a chain has one request at each step"),
        ([EMBED | {"turns": 2}, RERANK], "a chain has one request at each step"),
        ([EMBED, CHAT | {"prompt_tokens": {"column": "n"}}], "Give the first step `arrivals"),
        ([EMBED, CHAT | {"api": "rerank"}], "Move that bound to the step that streams"),
        ([EMBED, CHAT | {"slo": "ttft.end_to_end.p95=1s"}], "like end_to_end: {ttft: {p99: 50ms}}"),
        ([EMBED, CHAT | {"slo": {"end_to_end": {"ttft": "1s"}}}], "like end_to_end: {ttft: {p99: 50ms}}"),
        ([EMBED, CHAT | {"slo": {"end_to_end": {"p9": {"ttft": "1s"}}}}], "like end_to_end: {ttft: {p99"),
        ([EMBED, CHAT | {"slo": "end_to_end.ttft=1s"}], "like end_to_end.ttft.p99=50ms"),
        ([EMBED, CHAT | {"slo": "end_to_end.tpot.p95=1s"}], "'tpot' belongs right under 'slo'"),
        ([EMBED, CHAT | {"slo": {"ttft": {"max_errors": "1%"}}}], "'max_errors' belongs right under 'slo'"),
        ([EMBED, CHAT | {"end_to_end": {"p95": "1s"}}], "Move it under 'slo'"),
        ([RERANK | {"after": "rerank"}], "never starts: 'rerank' after 'rerank'"),
        ([{"model": "embed", "after": "rerank"}, RERANK], "'embed' after 'rerank' after 'embed'"),
        (
            [{"model": "0", "rate": 1}, *({"model": str(n + 1), "after": str(n)} for n in range(16))],
            "has 17 steps, and the limit is 16",
        ),
    ],
)
def test_a_wrong_chain_is_refused_with_its_fix(workloads, message):
    with pytest.raises(BadInput, match=message):
        build_scenario({"workloads": workloads})


def test_flags_keep_a_chain_together(tmp_path, capsys):
    path = write_scenario(tmp_path, EMBED | {"slo": "p50=5ms"}, RERANK, {"model": "other", "rate": 1})
    first, last = read_scenario(RunFlags(scenario=path, model="rerank", rate="70", slo="p90=1s")).workloads
    assert (first.rate, last.rate, last.after) == (70, None, ("embed",))
    assert (str(first.headline), str(last.headline)) == ("p50 <= 5ms", "p90 <= 1s")
    assert "so the run includes 'embed'" in capsys.readouterr().err
    first, last, _ = read_scenario(RunFlags(scenario=path, slo="p99=1s,end_to_end.p99=2s")).workloads
    assert (len(first.bounds), len(last.bounds)) == (1, 2)


def test_choosing_a_later_step_brings_its_chain_and_flags_go_where_they_apply(tmp_path, capsys):
    file = tmp_path / "s.yaml"
    file.write_text("workloads: [{model: a, rate: 5}, {model: b, after: a}, {model: c, rate: 1}]")
    first, last = read_scenario(RunFlags(scenario=file, model="b", rate="9", slo="p99=1s")).workloads
    assert (first.rate, first.slo, last.rate, last.after, str(last.headline)) == (
        9,
        None,
        None,
        ("a",),
        "p99 <= 1s",
    )
    assert "so the run includes 'a'" in capsys.readouterr().err
    every = read_scenario(RunFlags(scenario=file, slo="p50=1s,end_to_end.p99=2s")).workloads
    assert [len(workload.bounds) for workload in every] == [1, 2, 1]


def test_shares_branches_and_the_first_token_are_stored_as_they_were_written():
    rerank = RERANK | {"api": "rerank", "share": 0.6}
    scenario = build_scenario({"workloads": [EMBED, rerank, CHAT | {"after": ["embed", "rerank"]}]})
    _, second, last = (content := scenario_content(scenario))["workloads"]
    assert (second["after"], second["share"], last["after"]) == ("embed", 0.6, ["embed", "rerank"])
    assert last["slo"]["end_to_end"] == CHAT["slo"]["end_to_end"]
    assert build_scenario(content).workloads == scenario.workloads
    assert str(scenario.workloads[2].bounds[0]) == "end_to_end ttft p95 <= 800ms"


@pytest.mark.parametrize("load", ["steady", "constant", "volume", "time", "time and rate"])
def test_a_step_on_its_own_has_its_share_of_the_traffic_on_the_same_clock(tmp_path, load):
    (file := tmp_path / "day.csv").write_text("time_s,rps\n0,10\n30,30\n")
    first = {
        "steady": {"rate": 40},
        "constant": {"rate": 40, "arrivals": "constant"},
        "volume": {"arrivals": {"trace": {"file": file, "factor": 2}}},
        "time": {"arrivals": {"trace": {"file": file, "factor": 2, "scale": "time"}}},
        "time and rate": {"rate": 40, "arrivals": {"trace": {"file": file, "scale": "time"}}},
    }[load]
    steps = [{"model": name, "after": "a", "share": "50%"} for name in "bc"]
    steps += [{"model": "d", "after": ["b", "c"], "share": "40%"}, {"model": "e", "after": ["b", "d"]}]
    workloads = build_scenario({"workloads": [{"model": "a"} | first, *steps]}).workloads
    for seconds in (15, 30):
        rates = [mean_rate(on_its_own(workloads, workload), seconds) for workload in workloads]
        assert rates == pytest.approx([rates[0] * share for share in (1, 0.5, 0.5, 0.3, 0.6)])
