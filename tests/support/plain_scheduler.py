"""Continuous batching at its plainest: every step, every request, and a cache of single tokens."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Sequence:
    row: int
    at: float
    prompt: int
    output: int
    names: list
    """One for each token. Two requests share a token if it has the same name."""
    session: int
    known: float = math.inf
    """How much of its prompt the server can have seen."""
    computed: int = 0
    held: int = 0
    slot: int = 0
    cached: int = -1
    done: float = math.inf
    decodes: bool = False
    times: tuple = ()

    @property
    def length(self):
        return self.prompt + len(self.times)


class PlainScheduler:
    def __init__(self, limits, times, asked, timeout_s):
        self.limits, self.terms, self.asked, self.timeout_s = limits, times, asked, timeout_s
        self.slots = limits.engine == "llama.cpp"
        self.block = 1 if self.slots else 16
        self.users, self.idle = Counter(), {}
        self.running, self.waiting, self.all = [], [], {}
        self.now = self.began = -math.inf
        self.preemptions = 0
        self.holders, self.freed = [None] * limits.max_batch, [-math.inf] * limits.max_batch
        self.coming = [self.sequence(row, asked.at_s[row], row) for row in np.flatnonzero(asked.follows == 0)]

    def sequence(self, row, at, session):
        asked, tree = self.asked, self.asked.tree
        prompt, output = asked.prompt_tokens[row], asked.output_tokens[row]
        names = [("own", session, place) for place in range(prompt + output)]
        node = asked.prefix[session] if self.limits.prefix_cache else -1
        while node >= 0:
            end = min(tree.ends[node], asked.prompt_tokens[session])
            names[:end], node = [("shared", node, place) for place in range(end)], tree.parents[node]
        self.all[row] = Sequence(row, at, prompt, output, names, session)
        return self.all[row]

    def play(self):
        while self.coming or self.running or self.waiting:
            self.coming.sort(key=lambda each: each.at)
            if not self.running and not self.waiting:
                self.now = max(self.now, self.coming[0].at)
            oldest = (self.running + self.waiting)[:1]
            if self.coming and self.coming[0].at <= self.now:
                if (each := self.coming.pop(0)).prompt + each.output <= self.limits.longest:
                    self.waiting.append(each)
                else:
                    self.follow(each, each.at)
            elif oldest[0].at + self.timeout_s <= self.now:
                self.leave(oldest[0], self.seen(oldest[0]))
            else:
                self.step()
        return self.all

    def used(self, sequences):
        return len(self.users) + self.block // 2 * (sequences - 1)

    def step(self):
        preempted, kv = False, self.limits.kv_tokens
        while not self.slots and self.used(len(self.running)) + sum(s.decodes for s in self.running) > kv:
            self.waiting.insert(0, self.running[-1])
            self.stop(self.running[-1])
            preempted, self.preemptions = True, self.preemptions + 1
        known_by = self.began if self.limits.steps_ahead and self.running else self.now
        budget, chunks = self.limits.max_batch_tokens, {}
        for each in self.running:
            self.hold(each)
            chunks[each] = min(each.length - each.computed, budget)
            budget -= chunks[each]
        while self.waiting and budget and not preempted and self.admits(self.waiting[0], budget, known_by):
            self.running.append(each := self.waiting.pop(0))
            there = [name in self.users or name in self.idle for name in each.names[: each.length - 1]]
            found = min([*there, False].index(False), each.known if each.cached < 0 else math.inf)
            each.computed = found // self.block * self.block
            each.cached = each.computed if each.cached < 0 else each.cached
            self.hold(each)
            self.seat(each)
            chunks[each] = min(each.length - each.computed, budget)
            budget -= chunks[each]
        if self.slots and sum(each.length for each in self.running) > kv:
            for each in list(self.running):
                each.computed = 0
                self.leave(each, math.inf)
        elif chunks:
            self.compute(chunks)

    def admits(self, each, budget, known_by):
        needed = sum(name not in self.users for name in each.names[: each.length])
        return (
            len(self.running) < self.limits.max_batch
            and each.at <= known_by
            and (self.slots or self.used(len(self.running) + 1) + needed <= self.limits.kv_tokens)
            and (each.output or not budget < each.length <= self.limits.max_batch_tokens)
        )

    def seat(self, each):
        def likeness(slot):
            last, prefix = self.holders[slot], self.asked.prefix[each.session]
            alike = last and self.asked.prefix[last.session] == prefix >= 0 and self.limits.prefix_cache
            tokens = each.computed if last and last.session == each.session else 0
            tokens = tokens or (self.asked.tree.ends[prefix] if alike and last.session != each.session else 0)
            return (tokens, -slot, 0) if tokens > 0.1 * each.prompt else (0, -self.freed[slot], slot)

        slot = max((slot for slot, at in enumerate(self.freed) if at < math.inf), key=likeness)
        self.holders[slot], self.freed[slot], each.slot = each, math.inf, slot

    def compute(self, chunks):
        terms, busy = self.terms, "".join("x" if at == math.inf else " " for at in self.freed)
        passes = len(busy.split()) if self.slots and self.limits.split else 1
        ms = terms.step_ms * passes + terms.prefill_step_ms * any(not each.decodes for each in chunks)
        spared = terms.decode_discount * sum(each.decodes for each in chunks)
        ms += terms.prefill_ms * max(0, sum(chunks.values()) - spared - terms.free_tokens)
        for each, chunk in chunks.items():
            if each.decodes:
                ms += terms.decode_ms + terms.context_ms * each.length
            else:
                ms += sum(terms.attention_ms * (each.computed + n) for n in range(chunk))
        self.began, self.now = self.now, self.now + ms / 1000
        for each, chunk in chunks.items():
            each.computed += chunk
            if each.computed == each.length:
                each.decodes, each.times = True, (*each.times, self.seen(each))
                if len(each.times) >= each.output:
                    self.leave(each, self.seen(each))

    def seen(self, each):
        return self.now + (self.terms.transit_ms + self.terms.transit_token_ms * each.prompt) / 1000

    def hold(self, each):
        for name in each.names[each.held : each.length]:
            self.users[name] += 1
            self.idle.pop(name, None)
        each.held, room = each.length, self.limits.kv_tokens + self.limits.host_cache_tokens
        while self.idle and self.used(len(self.running)) + len(self.idle) > room:
            del self.idle[next(iter(self.idle))]

    def stop(self, each):
        for place, name in reversed(list(enumerate(each.names[: each.held]))):
            self.users[name] -= 1
            if not self.users[name]:
                del self.users[name]
                if place < each.computed and self.limits.prefix_cache:
                    self.idle[name] = None
        each.held, each.decodes = 0, False
        self.freed[each.slot] = self.now
        self.running.remove(each)

    def leave(self, each, done):
        self.stop(each) if each in self.running else self.waiting.remove(each)
        each.done = done
        self.follow(each, self.now if done == math.inf else done)

    def follow(self, each, ended):
        turn, deadline = each.row + 1, each.at + self.timeout_s
        if turn < len(self.asked.at_s) and self.asked.follows[turn]:
            self.coming.append(
                self.sequence(turn, min(ended, deadline) + self.asked.at_s[turn], each.session)
            )
            self.coming[-1].known = each.prompt if each.done > deadline else math.inf
