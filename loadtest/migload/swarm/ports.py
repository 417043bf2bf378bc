"""Where Locust listens, and who may join it as a worker.

Its link is encrypted with CurveZMQ, under keys made from a shared secret.
A worker must know the master's public key to get through the handshake, and that key never travels.
So ZeroMQ drops a stranger before Locust hears of it, and no other master can pass for ours.
"""

import argparse
import errno
import hashlib
import ipaddress
import os
import socket
import sys
from typing import Any

import zmq
from zmq.utils import z85

from migload.common.channel import SECRET_VARIABLE
from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.common.processes import free_port
from migload.common.progress import note, report_failure
from migload.swarm.patches import adjust_sockets

_MASTER_PORT = 5557

# Locust parses its options again for the web form. By then it holds the ports itself, so check once.
_checked = False

LOOPBACK = "127.0.0.1"

_SHORTEST = 16
_FIX = (
    f"Set {SECRET_VARIABLE} to the same value for the master and each worker. "
    "`openssl rand -hex 32` makes one."
)


def settle_ports(options: argparse.Namespace) -> argparse.Namespace:
    """Locust listens on every interface by default. Here that takes a named host, or a secret."""
    global _checked
    options.web_host = options.web_host or LOOPBACK
    if options.processes and not options.master and not options.worker and options.master_bind_host == "*":
        options.master_bind_host = LOOPBACK
        if options.master_bind_port == options.master_port == _MASTER_PORT:
            options.master_bind_port = options.master_port = free_port()
    if not (_checked or options.list_commands or options.show_task_ratio or options.show_task_ratio_json):
        _checked = True
        try:
            _open_ports(options)
        except MigloadError as error:
            sys.exit(report_failure(error))
    return options


def _open_ports(options: argparse.Namespace) -> None:
    if options.worker:
        join_master(options.master_host)
        return
    if options.headful or not options.headless:
        _refuse_if_taken("--web-port", options.web_host, options.web_port)
    if options.master or options.processes:
        options.master_bind_host = admit_workers(options.master_bind_host)
        _refuse_if_taken("--master-bind-port", options.master_bind_host, options.master_bind_port)


def _refuse_if_taken(flag: str, host: str, port: int) -> None:
    """Left to Locust, this ends in a traceback, or with the exit status of a missed SLO."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host.strip("*[]"), port))
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            cause = f"Locust cannot listen on port {port}: {error.strerror}. Choose another with {flag}."
            raise CannotMeasure(cause) from None


def admit_workers(bind_host: str) -> str:
    """Gives the host for the master to listen on. Locust's default is `*`."""
    if not (secret := _secret()) and bind_host == "*":
        note(f"Only workers on this host can join. Those on other hosts need a secret. {_FIX}")
        bind_host = LOOPBACK
    if not secret and not _is_loopback(bind_host):
        raise BadInput(f"On {bind_host}, any host could take the requests and deliver records. {_FIX}")
    _encrypt(secret)
    return bind_host


def join_master(host: str) -> None:
    if not (secret := _secret()) and not _is_loopback(host):
        raise BadInput(f"A master at {host} takes only workers that know its secret. {_FIX}")
    if secret:
        note(f"Joining the master at {host}. It answers only if its {SECRET_VARIABLE} is the same.")
    _encrypt(secret)


def _secret() -> str:
    """The line's end that a file brings is no part of it."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if 0 < len(secret) < _SHORTEST:
        raise BadInput(f"A secret of under {_SHORTEST} characters could be guessed. {_FIX}")
    return secret


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _encrypt(secret: str) -> None:
    """With no secret the keys are no secret either, but they still keep another Locust out of the run."""
    private = z85.encode(hashlib.scrypt(os.fsencode(secret), salt=b"migload", n=2**14, r=8, p=1, dklen=32))

    def add_keys(socket: Any) -> None:
        if socket.type == zmq.ROUTER:
            socket.curve_server, socket.curve_secretkey = True, private
        else:
            socket.curve_serverkey = zmq.curve_public(private)
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()

    adjust_sockets(add_keys)
