"""The floor under a generator's CPU: it only sleeps, writes a ready request, and throws the answers away.

python benchmarks/bare_loop.py HOST:PORT MODEL RATE SECONDS      It prints its microseconds a request.
"""

import random
import select
import socket
import sys
import time
from contextlib import closing

from migload.load.address import Address
from migload.load.job import Access
from migload.load.poller import LOOK_NS, ask_for_prompt_wakeups
from migload.load.protocols.grpc import http2
from migload.load.protocols.grpc.calls import INFER, framed, request_headers
from migload.load.protocols.grpc.client import TritonClient
from migload.scenario.workload import Workload

# As many as migload opens to an address that may hide replicas.
CONNECTIONS = 120

url, model, rate, seconds = sys.argv[1], sys.argv[2], float(sys.argv[3]), float(sys.argv[4])
address, count = Address(url=url), round(rate * seconds)
with closing(TritonClient(url)) as client:
    body = framed(client.build_pool(Workload(model=model, rate=rate), client.model(model), 1).requests[0])
talk = http2.Connection(request_headers(INFER, address, Access()), print)
peers, answers = [], select.epoll()
for _ in range(CONNECTIONS):
    peers.append(peer := socket.create_connection(address.host_and_port))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.sendall(b"".join(talk.outgoing))
    peer.recv(1 << 16)
    peer.sendall(http2.frame(http2.SETTINGS, http2.ACK, 0))
    answers.register(peer, select.EPOLLIN)
by_fd, plan, due_s = {peer.fileno(): peer for peer in peers}, [], 0
for number in range(count):
    stream, due_s = 2 * (number // CONNECTIONS) + 1, due_s + random.expovariate(rate)
    head = http2.frame(http2.HEADERS, http2.END_HEADERS, stream, talk._block)
    head += http2.frame(http2.DATA, http2.END_STREAM, stream, body)[:9]
    plan.append((due_s, peers[number % CONNECTIONS], head))

ask_for_prompt_wakeups()
start_s, spent_s, look_s = time.monotonic(), time.process_time(), 0
for due_s, peer, head in plan:
    if (wait_s := start_s + due_s - time.monotonic()) > 0:
        time.sleep(wait_s)
    peer.sendmsg([head, body])
    if due_s > look_s:
        look_s = due_s + LOOK_NS / 1e9
        for fd, _ in answers.poll(0):
            by_fd[fd].recv(1 << 16)
print((time.process_time() - spent_s) / count * 1e6)
