"""A kind of server that the product knows nothing of, simulated and planned through the seam alone."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from migload import NoPlan, plan
from migload.common.errors import BadInput
from migload.planning.folder import planned_content
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from migload.simulation import kinds
from migload.simulation.luck import Doubt
from migload.simulation.seam import Answers, ServerModel, Setting
from migload.simulation.simulate import simulate
from support.brute_force import row


@dataclass(frozen=True, eq=False, kw_only=True)
class Typing(Setting):
    """One answer at a time, a token after another. It rejects a request for over 100."""

    token_s: float

    def serve(self, requests, seed, timeout_s):
        tokens = np.broadcast_to(requests.asks["tokens"], len(requests.at_s))
        work_s = self.token_s * tokens * (tokens <= 100)
        before_s = np.cumsum(work_s) - work_s
        start_s = before_s + np.maximum.accumulate(requests.at_s - before_s)
        first_ns = ((start_s + self.token_s) * 1e9).round().astype(np.int64)
        return Answers(np.where(work_s, start_s + work_s, np.inf), [work_s.sum()], {"first_ns": first_ns})

    def slowed(self, factor):
        return replace(self, token_s=factor * self.token_s)

    def ceiling_rps(self, rates):
        return 1 / (self.token_s * np.average(list(map(tokens_of, self.model.workloads)), weights=rates))

    @property
    def unloaded_s(self):
        return self.token_s * max(map(tokens_of, self.model.workloads))


class Typist(ServerModel):
    @staticmethod
    def takes(scenario, workload):
        return workload.streams_tokens

    def asks(self, workload, numbers, seed):
        return {"tokens": tokens_of(workload)}

    def setting(self, where, *, emulated):
        rows = self.profile.rows_of(self.site)
        return Typing(model=self, rows=rows, doubt=Doubt.of(rows), token_s=rows[0].latency_ms / 1000)

    def settings(self, within_s, max_instances, *, margin):
        yield self.setting(None, emulated=False)


def tokens_of(workload):
    return workload.output_tokens.choice[0]


@pytest.fixture(autouse=True)
def known(monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", [Typist, *kinds.KINDS])


PROFILE = Profile([row("chat", latency_ms=1), row("m", latency_ms=4)])
CHAT = {"model": "chat", "output_tokens": 10}
APART = [{"slice": "1g", "models": ["m"]}, {"slice": "1g", "models": ["chat"]}]
FIRST = {"model": "m", "rate": 50}
AGAIN = {"name": "again", "model": "m", "after": "chat", "slo": "end_to_end.p99=150ms"}


def scenario(*workloads, layout=None, **keys):
    models = {"chat": {"command": ["typist", "{port}"], "protocol": "openai"}}
    layouts = {"l": layout} if layout else {}
    return build_scenario(
        {"duration": 20, "models": models, "workloads": workloads, "layouts": layouts} | keys
    )


def replayed(given, result):
    return simulate(build_scenario(planned_content(given, result)), PROFILE).summary()


@pytest.mark.parametrize(("bound", "verdict"), [("2ms", "met"), ("0.5ms", "missed")])
def test_its_own_columns_are_judged_as_a_live_runs_are(bound, verdict):
    chat = CHAT | {"rate": 50, "arrivals": "constant", "slo": f"ttft.p99={bound}"}
    result = simulate(scenario(chat, layout="2x1g"), PROFILE).summary().workloads["chat"]
    assert (result.ttft_ms.p99, result.latency_ms.p99) == pytest.approx((1, 10))
    assert result.verdict == verdict


def test_it_gets_ranges_from_its_profiles_drift():
    given = scenario(CHAT | {"rate": 20, "arrivals": "constant"}, layout="1g")
    ranges = simulate(given, Profile([row("chat", latency_ms=1, drift=0.1)])).manifest.predicted_ranges
    assert ranges["chat"].latency_ms["p50"] == pytest.approx(10 * np.exp([-0.196, 0.196]), rel=0.001)


def test_it_is_sized_for_its_first_token():
    given = scenario(CHAT | {"rate": 100, "slo": "ttft.p99=11ms"})
    result = plan(given, PROFILE)
    # In M/D/1, 1 - (1 - load) * exp(load) wait longer than one answer takes. The margin allows 0.263%.
    entry = result.gpus[0].slices[0]
    assert (entry.capacity_rps, entry.slice_keys) == (pytest.approx(7.1, rel=0.05), {})
    assert (result.gpu_count, result.fits, result.predicted["chat"].verdict) == (3, True, "met")
    assert replayed(given, result).verdict == "met"
    with pytest.raises(NoPlan, match="'chat'"):
        plan(scenario(CHAT | {"rate": 100, "slo": "ttft.p99=0.5ms"}), PROFILE)


def test_a_chain_hands_its_answers_from_one_kind_to_the_other_and_back():
    layout = [APART[0] | {"workloads": ["m"]}, APART[1], APART[0] | {"workloads": ["again"]}]
    records = simulate(scenario(FIRST, CHAT | {"after": "m"}, AGAIN, layout=layout), PROFILE).records
    first, chat, again = (records.take(records.workload == at) for at in range(3))
    assert np.array_equal(chat.scheduled_ns, first.done_ns) and np.array_equal(
        again.scheduled_ns, chat.done_ns
    )
    assert np.array_equal(again.chain_ns, first.scheduled_ns)
    assert (chat.values_ns("ttft").min(), again.values_ns().min()) == pytest.approx((1e6, 4e6), abs=2)
    assert not first.shows("gap") and (first.first_ns == -1).all()


def test_a_chain_comes_back_to_one_of_its_servers_by_way_of_another_kind():
    first = CHAT | {"name": "rewrite", "rate": 10, "arrivals": "constant"}
    given = scenario(first, {"model": "m", "after": "rewrite"}, CHAT | {"after": "m"}, layout=APART)
    chat = simulate(given, PROFILE).summary().workloads["chat"]
    assert (chat.end_to_end_ttft_ms.max, chat.end_to_end_ms.max) == pytest.approx((10 + 4 + 1, 10 + 4 + 10))


def test_the_last_step_of_a_chain_gets_a_budget_for_its_first_token(tmp_path):
    chat = CHAT | {"after": "m", "output_tokens": 100, "slo": "end_to_end.ttft.p90=20ms"}
    result = plan(given := scenario(FIRST | {"rate": 1}, chat), PROFILE, out=tmp_path)
    (chain,), predicted = result.chains, result.predicted["chat"]
    assert [chain.budget(step).metric for step in chain.budgets_ms] == ["latency", "ttft"]
    assert (predicted.end_to_end_ttft_ms.p50, predicted.end_to_end_ms.p50) == pytest.approx((5, 104))
    assert result.fits and replayed(given, result).verdict == "met"
    assert '>end to end, first token</td><td class="figure">5.00<' in (tmp_path / "report.html").read_text()


def test_a_request_that_it_rejects_ends_its_chain():
    given = scenario(CHAT | {"rate": 50, "output_tokens": 101}, AGAIN, layout=APART)
    chat, again = simulate(given, PROFILE).summary().workloads.values()
    assert chat.statuses["rejected"] == chat.scheduled == again.chain.started > 0
    assert (again.scheduled, again.verdict) == (0, "missed")


def test_it_is_planned_in_one_fleet_and_one_chain_with_tritons_models():
    given = scenario(FIRST, CHAT | {"after": "m", "slo": "ttft.p95=40ms"}, AGAIN)
    result = plan(given, PROFILE)
    assert result.fits and list(result.chains[0].budgets_ms) == ["m", "chat", "again"]
    limits = {entry.model: entry.max_batch for gpu in result.gpus for entry in gpu.slices}
    assert limits == {"m": 1, "chat": None}
    assert replayed(given, result).verdict == "met"


@pytest.mark.parametrize(
    ("workloads", "layout", "routing"),
    [
        ([FIRST, CHAT | {"rate": 1}], "1g", "random"),
        ([CHAT | {"rate": 1}], "2x1g", "least-outstanding"),
    ],
)
def test_what_it_cannot_play_together_is_refused(workloads, layout, routing):
    with pytest.raises(BadInput, match=r"'chat'.*slices of its own"):
        simulate(scenario(*workloads, layout=layout, routing=routing), PROFILE)
