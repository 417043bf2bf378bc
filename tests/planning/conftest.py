import pytest


@pytest.fixture
def short_samples(monkeypatch):
    monkeypatch.setattr("migload.planning.sizing.offers._SCREEN_REQUESTS", 10_000)
    monkeypatch.setattr("migload.planning.sizing.offers._FINAL_REQUESTS", 30_000)
    monkeypatch.setattr("migload.planning.checking.forecast._MOST_REQUESTS", 50_000)
    monkeypatch.setattr("migload.simulation.tokens.model._SATURATING", 2000)
