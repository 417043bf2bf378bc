"""The router under a real nginx, and the scaling rule in a real Prometheus, by `make test-cluster`."""

import re
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import urllib3

from migload.common.processes import Child, free_port, is_listening
from migload.serving.deploy.scaling import Ladder, Rung
from support.commands import wait_until
from support.manifests import TWO_MODELS, documents, gpu
from support.nginx import NGINX

pytestmark = pytest.mark.slow


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def answering(address, port, text):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    return running(ThreadingHTTPServer((address, port), Handler))


@contextmanager
def name_server(records):
    """Like a cluster's, it gives a long answer only over TCP."""

    def answer(query, most):
        found = records.get(re.sub(rb"[\x00-\x1f]", b".", query[13:-5]).decode(), [])
        flags, found = (0x8183, []) if not found else (0x8380, []) if len(found) > most else (0x8180, found)
        answers = (struct.pack("!3HIH", 0xC00C, 1, 1, 30, 4) + socket.inet_aton(ip) for ip in found)
        return query[:2] + struct.pack("!5H", flags, 1, len(found), 0, 0) + query[12:] + b"".join(answers)

    class Short(socketserver.BaseRequestHandler):
        def handle(self):
            self.request[1].sendto(answer(self.request[0], 25), self.client_address)

    class Long(socketserver.StreamRequestHandler):
        def handle(self):
            while size := self.rfile.read(2):
                text = answer(self.rfile.read(int.from_bytes(size)), 4000)
                self.wfile.write(len(text).to_bytes(2) + text)

    with (
        running(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Long)) as port,
        running(socketserver.UDPServer(("127.0.0.1", port), Short)),
    ):
        yield port


def test_the_router_keeps_the_weights_while_replicas_come_and_go(deploy, tmp_path):
    said = subprocess.run([NGINX, "-v"], capture_output=True, text=True).stderr if NGINX else "0"
    if list(map(int, re.findall(r"\d+", said)[:3])) < [1, 27, 3]:
        pytest.skip("nginx 1.27.3 is not on the PATH: run `make test-cluster`")
    file = (
        deploy({"gpus": [gpu(0, "3g", a=1, b=1), gpu(0, a=3)]}, "kubernetes", **TWO_MODELS) / "servers.yaml"
    )
    services = documents(file, "Service").items()
    large, small = (f"{name}.migload.svc.k8s" for name, item in services if item["spec"].get("clusterIP"))
    records, port, front, health = (
        {large: ["127.0.0.2"], small: ["127.0.0.3"]},
        *(free_port() for _ in range(3)),
    )
    with ExitStack() as stack:
        for last in range(2, 42):
            stack.enter_context(answering(f"127.0.0.{last}", port, str(last)))
        config = documents(file, "ConfigMap")["router-model-a"]["data"]["router.conf"]
        changes = {
            "0.0.0.0:8000": f"127.0.0.1:{front}",
            "0.0.0.0:8009": f"127.0.0.1:{health}",
            "@:8000": f"@:{port}",
        }
        changes |= {"@DNS@": f"@DNS@:{stack.enter_context(name_server(records))}", "valid=5s": "valid=1s"}
        # Under root, the workers would look for a group that Debian lacks.
        changes["daemon off;"] = "daemon off; user root;"
        (tmp_path / "given").mkdir()
        (tmp_path / "given/router.conf").write_text(
            re.sub("|".join(changes), lambda m: changes[m[0]], config)
        )
        (tmp_path / "given/resolv.conf").write_text("search migload.svc.k8s svc.k8s\nnameserver 127.0.0.1\n")
        pod = documents(file, "Deployment")["router-model-a"]["spec"]["template"]["spec"]
        paths = {"/etc/migload": tmp_path / "given", "/etc": tmp_path / "given", "/tmp": tmp_path}
        script = re.sub("|".join(paths), lambda m: str(paths[m[0]]), pod["containers"][0]["command"][-1])
        stack.enter_context(Child(["sh", "-c", script.replace("$$", "$")], log=tmp_path / "log"))
        wait_until(lambda: is_listening("127.0.0.1", front))

        def split(count):
            url = f"http://127.0.0.1:{front}/v1/models"
            return Counter(urllib3.request("GET", url).data.decode() for _ in range(count))

        wait_until(lambda: split(8) == {"2": 6, "3": 2}, 30)
        records[small] = ["127.0.0.3", "127.0.0.4", "127.0.0.5"]
        wait_until(lambda: split(12) == {"2": 6, "3": 2, "4": 2, "5": 2}, 30)
        records |= {large: [], small: ["127.0.0.4", "127.0.0.5"]}
        wait_until(lambda: split(12) == {"4": 6, "5": 6}, 30)
        records[small] = [f"127.0.0.{last}" for last in range(2, 42)]
        wait_until(lambda: len(split(40)) == 40, 30)
        assert b"requests" in urllib3.request("GET", f"http://127.0.0.1:{health}/").data


@pytest.mark.skipif(
    not shutil.which("prometheus"), reason="prometheus is not on the PATH: run `make test-cluster`"
)
def test_prometheus_asks_for_the_replicas_that_the_arithmetic_does(tmp_path):
    ladder = Ladder([Rung(100, 4), Rung(30, 20), Rung(100, 8)], spare_rps=130, headroom=0.2, start_s=105)
    rates = np.repeat([0, 50, 333, 620, 90], 20)
    counts, times = 15 * np.cumsum(rates), int(time.time()) - 1800 + 15 * np.arange(len(rates))
    page = "".join(f"requests_total {n} {1000 * at}\n" for n, at in zip(counts, times, strict=True))
    port = free_port()

    def ask(query, at):
        fields = {"query": query, "time": at + 0.001}
        answer = urllib3.request("GET", f"http://127.0.0.1:{port}/api/v1/query", fields=fields, retries=False)
        return [float(found["value"][1]) for found in answer.json()["data"]["result"]]

    def has_counts():
        with suppress(urllib3.exceptions.HTTPError, ValueError):
            return ask("requests_total", times[-1])

    with answering("127.0.0.1", 0, page) as source:
        job = f"{{job_name: a, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{source}']}}]}}"
        (tmp_path / "p.yaml").write_text(f"scrape_configs: [{job}]")
        flags = [f"--config.file={tmp_path}/p.yaml", f"--storage.tsdb.path={tmp_path}/data"]
        with Child(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], log=tmp_path / "log"):
            wait_until(has_counts)
            # At 9, Prometheus has nothing from `lead_s` before.
            for step in (9, 28, 39, 48, 59, 68, 88, 99):
                asked = [ask(query, times[step])[0] for query in ladder.queries("requests_total")]
                replicas = [
                    min(np.ceil(x / r.capacity_rps), r.slices)
                    for x, r in zip(asked, ladder.rungs, strict=True)
                ]
                assert replicas == list(ladder.replicas(rates[step], rates[max(0, step - 12)]))
            assert ask(ladder.queries("absent_total")[0], times[-1]) == []
