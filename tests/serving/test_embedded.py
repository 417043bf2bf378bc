"""Fetching the embedded server, from a small wheel that stands in for NVIDIA's."""

import hashlib
import os
import platform
import sys
import sysconfig
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from migload.common.errors import CannotMeasure
from migload.serving import embedded

WHEEL = "nvidia_pytriton-0.7.0-py3-none-any.whl"


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """An empty cache, and a pip that knows of this wheel alone."""
    path = tmp_path / "links" / WHEEL
    path.parent.mkdir()
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    with zipfile.ZipFile(path, "w") as archive:
        info = "nvidia_pytriton-0.7.0.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: nvidia-pytriton\nVersion: 0.7.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        for name in (
            "bin/tritonserver",
            "backends/python/triton_python_backend_utils.py",
            f"python_backend_stubs/{python}/triton_python_backend_stub",
        ):
            archive.writestr(f"pytriton/tritonserver/{name}", name)
    for key in [key for key in os.environ if key.startswith("PIP_")]:
        monkeypatch.delenv(key)
    pip = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(path.parent), "RESUME_RETRIES": "0"}
    for key, value in pip.items():
        monkeypatch.setenv(f"PIP_{key}", value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return path


def trust(wheel, monkeypatch):
    monkeypatch.setitem(
        embedded.WHEEL_SHA256, platform.machine(), hashlib.sha256(wheel.read_bytes()).hexdigest()
    )


def cached_folders():
    return [path.name for path in embedded.install_folder().parent.glob("*/")]


@pytest.mark.slow
def test_two_runs_with_an_empty_cache_fetch_once_even_after_a_killed_fetch(wheel, monkeypatch, capsys):
    trust(wheel, monkeypatch)
    folder = embedded.install_folder()
    (folder.with_name(f"{folder.name}.part") / "unpacked").mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: embedded.ensure_installed(), range(2))
    assert first == second
    assert os.access(first / "backends/python/triton_python_backend_stub", os.X_OK)
    assert capsys.readouterr().err.count("Fetching Triton") == 1
    assert cached_folders() == [folder.name]


@pytest.mark.slow
def test_a_wheel_with_another_hash_is_not_installed(wheel):
    with pytest.raises(CannotMeasure, match="not that of NVIDIA's wheel"):
        embedded.ensure_installed()
    assert cached_folders() == []


@pytest.mark.slow
def test_a_download_that_is_cut_off_leaves_nothing_and_the_next_one_works(wheel, monkeypatch):
    trust(wheel, monkeypatch)
    content, is_flaky = wheel.read_bytes(), True

    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:100] if is_flaky else content)

    with HTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("PIP_FIND_LINKS", f"http://127.0.0.1:{server.server_port}/{WHEEL}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(CannotMeasure, match=r"(?s)pip could not fetch.*PIP_FIND_LINKS"):
            embedded.ensure_installed()
        assert cached_folders() == []
        is_flaky = False
        # As in an environment that uv made.
        real = embedded.find_spec
        monkeypatch.setattr(embedded, "find_spec", lambda name: real(name) if name != "pip" else None)
        assert (embedded.ensure_installed() / "bin/tritonserver").exists()
        server.shutdown()


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (platform, "system", lambda: "Darwin", "this is macOS"),
        (platform, "libc_ver", lambda: ("glibc", "2.31"), "has glibc 2.31"),
        (platform, "libc_ver", lambda: ("", ""), "another C library"),
        (sysconfig, "get_config_var", lambda name: "/nowhere", "libpython.*--enable-shared"),
    ],
)
def test_a_machine_that_cannot_run_it_is_shown_the_way_forward(monkeypatch, module, name, value, message):
    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(sys, "base_prefix", "/nowhere")
    with pytest.raises(CannotMeasure, match=f"{message}.*launcher: docker.*-H HOST:PORT"):
        embedded.ensure_installed()
