"""The floor under the CPU for a token: it only writes a ready request, and reads each piece with its time.

python benchmarks/bare_streams.py URL BODY RATE SECONDS      It prints its microseconds a request.
"""

import select
import socket
import sys
import time
from urllib.parse import urlsplit

from migload.load.poller import LOOK_NS, ask_for_prompt_wakeups

SO_TIMESTAMPNS = 35
LAST_CHUNK = b"\r\n0\r\n\r\n"

url, body, rate, seconds = urlsplit(sys.argv[1]), sys.argv[2], float(sys.argv[3]), float(sys.argv[4])
head = (
    f"POST {url.path}/chat/completions HTTP/1.1\r\nhost: {url.netloc}\r\ncontent-length: {len(body)}\r\n\r\n"
)
request, count = (head + body).encode(), round(rate * seconds)
by_fd, idle, answers, sent = {}, [], select.epoll(), 0


def connect():
    peer = socket.create_connection((url.hostname, url.port))
    peer.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    by_fd[peer.fileno()] = peer
    answers.register(peer, select.EPOLLIN)
    return peer


ask_for_prompt_wakeups()
start_s, spent_s = time.monotonic(), time.process_time()
while sent < count or len(idle) < len(by_fd):
    if sent < count and time.monotonic() >= start_s + sent / rate:
        (idle.pop() if idle else connect()).sendall(request)
        sent += 1
    time.sleep(LOOK_NS / 1e9)
    for fd, _ in answers.poll(0):
        piece = by_fd[fd].recvmsg(1 << 16, 64)[0] or sys.exit("The server closed a connection.")
        if LAST_CHUNK.endswith(piece[-len(LAST_CHUNK) :]):
            idle.append(by_fd[fd])
print((time.process_time() - spent_s) / count * 1e6)
