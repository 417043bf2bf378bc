"""The fit, on engines whose step times are known."""

from dataclasses import fields, replace

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.profiles.requests import SeenRequests
from migload.profiles.rows import ProfileRow
from migload.simulation.tokens import fit_replay
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit import error_at, fit_row, slowness
from migload.simulation.tokens.fit_replay import ObservedLoad
from migload.simulation.tokens.playing import TokenRequests
from support.made_up_engines import (
    LIMITS,
    TIMES,
    closed,
    columns,
    poisson,
    prediction_errors,
    ranges_hold,
    seen,
)
from support.vllm_runs import RUNS, VllmRun

KNOWN = columns() | {"steps_ahead": 0}
OTHER_LOAD = poisson(600, 8, prompt=250, output=90, seed=9)


def assert_predicts(row, requests=OTHER_LOAD, **truth):
    for metric, errors in prediction_errors(row, requests, **truth).items():
        assert (np.abs(errors) < (0.05, 0.1)).all(), (metric, errors)


@pytest.mark.parametrize("name", RUNS)
def test_half_of_a_real_vllm_run_predicts_the_rest(shared_data, tmp_path, name):
    for metric, errors in VllmRun(shared_data, name).errors(tmp_path, half=True).items():
        assert (np.abs(errors) < (0.1, 0.2)).all(), (metric, errors)


def test_a_fit_finds_the_engine_and_always_the_same_one():
    limits = LIMITS._replace(steps_ahead=1)
    runs = [seen(poisson(100, 8), limits)]
    row = fit_row(runs, columns())
    assert (row.steps_ahead, row.step_ms) == (1, pytest.approx(12, rel=0.03))
    assert row.prefill_ms == pytest.approx(0.08, rel=0.06)
    assert abs(row.ttft_p50_error) < 0.03 and abs(row.tpot_p99_error) < 0.03 and 0 < row.fit_error < 0.05
    assert_predicts(row, limits=limits)
    assert fit_row(runs, columns()) == row


def test_a_decode_that_is_cheaper_than_a_token_of_a_prompt_is_told_from_its_context():
    plain, limits = StepTimes(7.5, 0, 0.1, 0.06, 1e-4, decode_discount=1), LIMITS._replace(kv_tokens=200_000)
    runs = [seen(poisson(count, rate, output=100), limits, plain) for count, rate in ((100, 2), (300, 10))]
    row = fit_row(runs, columns(limits) | {"steps_ahead": 0})
    assert row.context_ms == pytest.approx(1e-4, rel=0.25)
    assert error_at(row, 600, 50) == row.fit_error < error_at(row, 30, 600) < error_at(row, 9000, 100)
    for other in (poisson(400, 1, 2500, 500), poisson(400, 10, 30, 200)):
        errors = prediction_errors(row, other, limits, plain)
        assert all(abs(p50) < 0.1 for p50, _ in errors.values()), errors
        assert ranges_hold(row, other, limits, plain).all()


def test_the_range_from_an_overloaded_run_holds_an_idle_server():
    times, limits = StepTimes(10, prefill_ms=0.1, transit_ms=3), LIMITS._replace(max_batch=8)
    run = seen(poisson(100, 20)._replace(output_tokens=11), limits, times)
    row = fit_row([run], columns(limits) | {"steps_ahead": 0})
    assert ranges_hold(row, poisson(50, 0.1, 30, 10), limits, times).all()


def test_requests_of_two_replicas_are_no_sure_fit_of_one():
    asked = poisson(400, 1)
    ramp = (2 * np.sqrt(asked.at_s), asked.prompt_tokens, asked.output_tokens)
    parts = [seen(TokenRequests(*(column[at::2] for column in ramp))) for at in (0, 1)]
    both = SeenRequests(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(SeenRequests)))
    row = fit_row([both.in_order().take(slice(200))], KNOWN, whole=False)
    assert "several replicas" in row.note
    assert ranges_hold(row, poisson(600, 8)).all()


def test_the_slowness_of_a_run_is_the_factor_on_its_times():
    row = ProfileRow(**KNOWN | TIMES._asdict())
    assert slowness(row, [seen(OTHER_LOAD, times=TIMES.slowed(1.3))]) == pytest.approx(1.3, rel=0.01)


def test_an_embedder_of_several_texts_has_no_terms_for_answers():
    times = StepTimes(step_ms=4, prefill_ms=0.02, attention_ms=2e-5, transit_ms=1)
    row = fit_row([seen(poisson(150, 25, 800, 0)._replace(texts=4), times=times)], KNOWN)
    assert (row.decode_ms, row.context_ms, row.ttft_p50_error) == (0, 0, None)
    assert 300 < row.seen_prompt_tokens <= 401
    assert_predicts(row, poisson(600, 30, 500, 0)._replace(texts=4), times=times)


def test_cache_hits_inside_the_prompts_counts_are_not_taken_for_speed():
    asked = poisson(100, 6)
    row = fit_row(
        [seen(asked._replace(prompt_tokens=asked.prompt_tokens + 800, least_cached=800))], KNOWN, None
    )
    assert "shared_prefix" in row.note
    assert_predicts(row)


def test_a_closed_loop_is_played_as_one():
    clients, full, slow = closed(400, 8), LIMITS._replace(max_batch=8), TIMES.slowed(1.2)
    played = ObservedLoad([seen(clients, full)]).times_s(full, slow)["ttft"]
    assert np.median(played) == pytest.approx(np.median(seen(clients, full, slow).times_s()["ttft"]), rel=0.1)


def test_stretches_of_a_long_run_begin_with_its_backlog(monkeypatch):
    monkeypatch.setattr(fit_replay, "_MOST_REQUESTS", 600)
    load = ObservedLoad.sampled([seen(poisson(2000, 18))])
    played, real = load.times_s(LIMITS, TIMES), load.seen.times_s()
    assert load.seen.timed.sum() == 600 and np.nanmax(real["ttft"]) > 10
    assert np.nanmedian(np.abs(played["ttft"] / real["ttft"] - 1)) < 0.02


def test_a_light_load_says_how_far_it_went():
    row = fit_row([seen(poisson(60, 1))], KNOWN)
    assert 2 <= row.seen_batch <= 5 and f"at most {row.seen_batch} requests" in row.note


def test_the_last_answers_of_a_file_that_was_cut_are_not_fitted():
    run = seen(poisson(200, 12, output=200)).take(slice(70))
    assert_predicts(fit_row([run], KNOWN, whole=False), poisson(600, 5, 250, 90))


SAME = closed(48, 8)._replace(prompt_tokens=500, output_tokens=60)
LATE = seen(poisson(160, 60)).take(slice(100, None))


@pytest.mark.parametrize(
    ("run", "limits", "said"),
    [
        (seen(poisson(12, 5)), LIMITS, "12 answered requests cannot"),
        (seen(closed(40, 1)), LIMITS, "one at a time, so they do not show what a batch costs"),
        (seen(SAME), LIMITS, "do not settle how long the server takes for one request at a time"),
        (seen(closed(64, 16)), LIMITS._replace(max_batch=8), "so the server's limit is not 8"),
        (seen(poisson(40, 8)), EngineLimits("vllm", 32, 2048, 600), "counts tokens and not blocks"),
        (LATE, LIMITS, "from an idle start"),
        (replace(LATE, timed=~LATE.timed), LIMITS, "0 answered requests"),
    ],
)
def test_requests_that_cannot_settle_it_are_refused(run, limits, said):
    with pytest.raises(BadInput, match=said):
        fit_row([run], columns(limits) | {"steps_ahead": 0})
