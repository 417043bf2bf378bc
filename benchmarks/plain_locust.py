"""The usual way to load Triton from Locust, as a peer: tritonclient under gevent, one call for each task."""

import os
import random
import time

import gevent
import grpc.experimental.gevent
import numpy as np
import tritonclient.grpc as triton
from locust import User, constant_throughput, events, task

grpc.experimental.gevent.init_gevent()

MODEL, RATE, USERS = os.environ["MODEL"], float(os.environ["RATE"]), int(os.environ["USERS"])
VALUES = np.random.default_rng(1).random((1, 64) if MODEL == "small" else (1, 3, 224, 224), np.float32)
CLIENTS = {}


class Caller(User):
    wait_time = constant_throughput(RATE / USERS)

    def on_start(self):
        if self.host not in CLIENTS:
            CLIENTS[self.host] = triton.InferenceServerClient(self.host)
        self.input = triton.InferInput("INPUT", VALUES.shape, "FP32").set_data_from_numpy(VALUES)
        gevent.sleep(random.random() * USERS / RATE)

    @task
    def infer(self):
        started = time.perf_counter()
        CLIENTS[self.host].infer(MODEL, [self.input])
        elapsed_ms = (time.perf_counter() - started) * 1000
        events.request.fire(request_type="gRPC", name=MODEL, response_time=elapsed_ms, response_length=0)
