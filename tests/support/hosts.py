"""Fixtures for a host whose GPUs are the stand-in's."""

import pytest

from support.nvml import Host


@pytest.fixture
def make_host(tmp_path, monkeypatch):
    return lambda *types: Host(tmp_path, monkeypatch, *types)


@pytest.fixture
def host(make_host):
    return make_host("a100-80gb")
