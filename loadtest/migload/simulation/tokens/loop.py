"""Continuous batching, step by step.

Requests that decode get a token each. The rest of a step's budget goes to prompts, oldest first, so only the
newest running request can be left with part of its prompt. When the cache is full, vLLM puts that request
back at the head of the queue, and llama.cpp fails all that run. Steps that only decode are taken together.
"""

import math
from typing import Any

import numpy as np

from migload.simulation.compiled import compiled_in_place
from migload.simulation.tokens.cache import append, evict, hold, look_up, release, unlink
from migload.simulation.tokens.slots import mark_slot, take_slot
from migload.simulation.tokens.state import AS_BEFORE, DECODING, NONE, PROMPTING, WAITING, Table

_NO_END = 2**62
# A cancelled request ends this long after its timeout at the soonest, so that no rounding makes it timely.
_LATE_S = 1e-6


@compiled_in_place
def run(servers: Table, requests: Table, nodes: Table, sent: Table, choices: Table, log: Table) -> None:
    """Play the rows `sent`, in that order, and the turns that follow them. A `log` is for one server."""
    for turn in range(len(sent)):
        _send(servers, requests, nodes, sent[turn], turn, choices, log)
    for at in range(len(servers)):
        _advance(servers[at], requests, nodes, np.inf, np.inf, log)


@compiled_in_place
def run_chains(
    servers: Table,
    requests: Table,
    nodes: Table,
    sent: Table,
    choices: Table,
    log: Table,
    followers: Table,
    due: Table,
) -> None:
    """As `run`, where a timely answer also counts towards sending each of its row of `followers`.

    Any server may then send another a request, so all keep to one clock. `due` has when each acts next.
    """
    given = turn = 0
    called = NONE
    while True:
        row = sent[given] if given < len(sent) else NONE
        if row == NONE or (called != NONE and requests[called].at < requests[row].at):
            row = called
        at = 0
        for other in range(len(due)):
            at = other if due[other] < due[at] else at
        server, coming = servers[at], np.inf if row == NONE else requests[row].at
        if due[at] < coming or (due[at] == coming and server.steps):
            until = due[at] if server.steps else np.nextafter(due[at], np.inf)
            _advance(server, requests, nodes, until, np.inf, log)
        elif row == NONE:
            return
        else:
            if row == called:
                called = _merged(requests, requests[row].older, requests[row].newer)
            else:
                given += 1
            _send(servers, requests, nodes, row, turn, choices, log)
            at, turn = requests[row].server, turn + 1
            server = servers[at]
        called = _call(server, requests, followers, called)
        next_turn = np.inf if server.turns == NONE else requests[server.turns].at
        due[at] = server.now if server.open else next_turn


@compiled_in_place
def _call(server: Any, requests: Table, followers: Table, called: int) -> int:
    """The heap `called`, with the requests that waited only for the server's latest answers."""
    while server.answered != NONE:
        answer = requests[server.answered]
        for row in followers[server.answered]:
            if row != NONE and answer.done <= answer.at + server.timeout:
                request = requests[row]
                request.at, request.awaits = max(request.at, answer.done + request.lag), request.awaits - 1
                if not request.awaits:
                    request.older = request.newer = NONE
                    called = _merged(requests, called, row)
        server.answered = answer.older
    return called


@compiled_in_place
def _send(
    servers: Table, requests: Table, nodes: Table, row: int, turn: int, choices: Table, log: Table
) -> None:
    """A request with all of its texts. If its `server` is ~r, it goes to the least loaded of `choices[r]`."""
    chosen, now = requests[row].server, requests[row].at
    if chosen < 0:
        least = (np.inf, 0)
        for at in choices[~chosen]:
            if at != NONE:
                _advance(servers[at], requests, nodes, now, now, log)
                load = (servers[at].open / servers[at].weight, servers[at].picked)
                if load < least:
                    chosen, least = at, load
        servers[chosen].picked = turn + 1
    server = servers[chosen]
    if server.steps > 1 and now <= server.began:
        _take_steps(server, server.steps, now)
    _advance(server, requests, nodes, now, now, log)
    while True:
        request, own = requests[row], nodes[requests[row].node]
        request.server, request.at = chosen, now
        if request.prefix != NONE and server.room:
            own.parent = server.free + 1 + request.prefix
        else:
            own.start = 0
        _enqueue(server, requests, row)
        row += 1
        if requests[row].server != AS_BEFORE:
            return


@compiled_in_place
def _advance(server: Any, requests: Table, nodes: Table, until: float, horizon: float, log: Table) -> None:
    """Begin the steps that begin before `until`, and end those that end by then.

    Steps that are taken together may go on until `horizon`.
    """
    while True:
        if server.steps and server.now <= until:
            _end_steps(server, requests, nodes)
        turn_at = np.inf if server.turns == NONE else requests[server.turns].at
        oldest = requests[server.ring].newer
        deadline = requests[oldest].at + server.timeout
        if server.turns != NONE and turn_at <= until and (turn_at <= server.now or not server.open):
            turn = server.turns
            server.turns = _merged(requests, requests[turn].older, requests[turn].newer)
            _enqueue(server, requests, turn)
        elif server.now >= until or not server.open:
            return
        elif deadline <= server.now:
            _leave(server, requests, nodes, oldest, max(server.now, deadline + _LATE_S))
        else:
            _begin_steps(server, requests, nodes, min(horizon, turn_at, deadline), log)


@compiled_in_place
def _enqueue(server: Any, requests: Table, at: int) -> None:
    if requests[at].prompt + requests[at].output > server.longest:
        requests[at].done = np.inf
        _follow(server, requests, at, requests[at].at)
        return
    server.now = max(server.now, requests[at].at)
    server.open += 1
    append(requests, server.ring, at)
    if server.waiting == server.ring:
        server.waiting = at
    if server.prompting == server.ring:
        server.prompting = at


@compiled_in_place
def _begin_steps(server: Any, requests: Table, nodes: Table, horizon: float, log: Table) -> None:
    """One step, or as many that only decode as begin before `horizon` with nothing to tell them apart."""
    preempted = False
    while not server.fails and server.used + server.decodes > server.kv:
        at = requests[server.waiting].older
        _stop(server, requests, nodes, at, server.room > 0)
        if server.prompting == server.waiting:
            server.prompting = at
        server.waiting, preempted = at, True
    decodes, known_by = server.decodes, server.began if server.ahead and server.running else server.now
    server.used += decodes
    tokens, pairs, prompts = _take_prompts(server, requests, nodes, -np.inf if preempted else known_by)
    # The requests of llama.cpp share no tokens.
    held = server.context + prompts if server.fails else server.used
    if held > server.kv:
        evict(server, nodes)
        server.used -= decodes
        while server.running:
            _leave(server, requests, nodes, requests[server.ring].newer, np.inf)
        return
    if not tokens + decodes:
        return
    passes = max(1, server.passes)
    first_s = server.step_s * passes + server.decode_s * decodes + server.context_s * server.context
    first_s += server.prefill_s * max(0.0, tokens + decodes * server.decode_tokens - server.free_tokens)
    if tokens:
        first_s += server.prefill_step_s + server.attention_s * pairs
    stretch = _beyond_trust(server, tokens, pairs) if server.distrust else 1.0
    server.first_s, server.growth_s = stretch * first_s, stretch * server.context_s * decodes
    server.start, server.steps, steps = server.now, 1, 1
    # A request that came too late for this step may join the next.
    joining = known_by < requests[server.waiting].at <= server.now
    if not (tokens or preempted or joining or len(log)):
        steps = min(server.next_end - server.step, 1 + (server.kv - held) // decodes)
    _take_steps(server, steps, horizon)
    if len(log):
        row = log[server.step]
        row.end_s, row.prefill_tokens, row.pairs, row.decodes = server.now, tokens, pairs, decodes
        row.passes = passes
        row.context, row.sequences, row.held = server.context, server.running, held - server.block // 2


@compiled_in_place
def _take_steps(server: Any, steps: int, horizon: float) -> None:
    """In place of those under way: so many, or those of them that begin before `horizon`."""
    first_s, growth_s = server.first_s, server.growth_s
    span_s, slope_s = horizon - server.start, first_s - growth_s / 2
    if steps > 1 and steps * (slope_s + growth_s * steps / 2) > span_s:
        root = 2 * span_s / (slope_s + math.sqrt(slope_s * slope_s + 2 * growth_s * span_s))
        steps = max(1, min(steps, math.ceil(root)))
    server.used += server.decodes * (steps - server.steps)
    server.steps = steps
    server.now = server.start + steps * (first_s + growth_s * (steps - 1) / 2)
    server.began = server.now - (first_s + growth_s * (steps - 1))


@compiled_in_place
def _beyond_trust(server: Any, tokens: int, pairs: int) -> Any:
    """How many times as long a step is taken to be, for going beyond what the profile saw."""
    decoding = max(server.decodes / server.trusted_batch, server.context / server.trusted_context)
    prompting = max(tokens / server.trusted_step, pairs / max(1, tokens) / server.trusted_prompt)
    return 1 + server.distrust * (max(1.0, decoding, prompting) - 1)


@compiled_in_place
def _take_prompts(server: Any, requests: Table, nodes: Table, known_by: float) -> tuple[int, int, int]:
    """A step's tokens of prompts, their pairs with earlier tokens, and the whole length of those prompts."""
    tokens = pairs = lengths = 0
    at, budget = server.prompting, server.budget - server.decodes
    while at != server.ring and tokens < budget:
        request = requests[at]
        length = request.prompt + request.made
        if request.phase == WAITING:
            # An encoder sees its whole text at once.
            must_wait = not request.output and budget - tokens < length <= server.budget
            if must_wait or server.running == server.max_batch or request.at > known_by:
                break
            evict(server, nodes)
            found, needed = look_up(nodes, request.node, length)
            if not server.fails and server.used + needed + server.block // 2 > server.kv:
                break
            hold(server, nodes, request.node, length)
            # A request's last block is half empty on average.
            server.used += server.block // 2
            if request.cached == NONE:
                found = min(found, request.most_cached)
            found = min(found, length - 1) // server.block * server.block
            found = max(found, min(request.least_cached, request.prompt - 1))
            request.phase, request.left = PROMPTING, length - found
            if request.cached == NONE:
                request.cached = found
            if server.slots:
                take_slot(server, requests, at, nodes[request.node].start, found)
            server.running += 1
            server.waiting = request.newer
        chunk = min(request.left, budget - tokens)
        pairs += chunk * (length - request.left) + chunk * (chunk - 1) // 2
        request.left -= chunk
        tokens, lengths, at = tokens + chunk, lengths + length, request.newer
    return tokens, pairs, lengths


@compiled_in_place
def _end_steps(server: Any, requests: Table, nodes: Table) -> None:
    server.step += server.steps
    server.busy += server.now - server.start
    server.context += server.steps * server.decodes
    server.steps = 0
    # An older request has seen every gap that a newer one has.
    at, gap_s = requests[server.prompting].older, server.now - server.began
    while at != server.ring and requests[at].gap < gap_s:
        requests[at].gap, at = gap_s, requests[at].older
    while server.prompting != server.waiting and not requests[server.prompting].left:
        request = requests[server.prompting]
        if request.made:
            request.earlier_gap = max(request.earlier_gap, server.now - request.done)
        else:
            request.first = server.now + _transit_s(server, request)
        request.phase, request.made = DECODING, min(request.made + 1, request.output)
        request.end = server.step + request.output - request.made
        server.next_end = min(server.next_end, request.end) if server.decodes else request.end
        server.decodes += 1
        server.context += request.prompt + request.made
        server.prompting = request.newer
    if server.next_end <= server.step:
        at, next_end = requests[server.ring].newer, _NO_END
        while at != server.prompting:
            request, newer = requests[at], requests[at].newer
            if request.end > server.step:
                next_end = min(next_end, request.end)
            else:
                _leave(server, requests, nodes, at, server.now)
            at = newer
        server.next_end = next_end


@compiled_in_place
def _transit_s(server: Any, request: Any) -> Any:
    return server.transit_s + server.transit_token_s * request.prompt


@compiled_in_place
def _stop(server: Any, requests: Table, nodes: Table, at: int, reusable: bool) -> None:
    """A running request gives up its place in the batch and its hold on the cache."""
    request = requests[at]
    evict(server, nodes)
    computed = request.prompt + request.made - request.left
    if request.phase == DECODING:
        decoded = request.output - request.made - (request.end - server.step)
        nodes[request.node].have += decoded
        request.made += decoded
        computed = request.prompt + request.made - 1
        request.done, request.earlier_gap, request.gap = server.now, max(request.earlier_gap, request.gap), 0
        server.decodes -= 1
        server.context -= request.prompt + request.made
    release(server, nodes, request.node, computed if reusable else 0)
    request.phase = WAITING
    server.used -= server.block // 2
    server.running -= 1
    if server.slots:
        mark_slot(server, request.slot, server.now)


@compiled_in_place
def _leave(server: Any, requests: Table, nodes: Table, at: int, done_s: float) -> None:
    request = requests[at]
    if request.phase != WAITING:
        _stop(server, requests, nodes, at, server.room > 0 and done_s < np.inf)
    if server.waiting == at:
        server.waiting = request.newer
    if server.prompting == at:
        server.prompting = request.newer
    unlink(requests, at)
    server.open -= 1
    request.done = done_s + _transit_s(server, request)
    if done_s < np.inf:
        request.older, server.answered = server.answered, at
    _follow(server, requests, at, server.now if done_s == np.inf else request.done)


@compiled_in_place
def _follow(server: Any, requests: Table, at: int, ended_s: float) -> None:
    """A session goes on after a failure too, with an answer in its history that the server has not seen."""
    request = requests[at]
    if request.next_turn != NONE:
        turn, deadline = requests[request.next_turn], request.at + server.timeout
        turn.at += min(ended_s, deadline)
        if turn.at >= server.last_turn:
            return
        if request.done > deadline:
            turn.most_cached = min(turn.most_cached, request.prompt)
        turn.server, turn.node, turn.prefix = request.server, request.node, request.prefix
        turn.older = turn.newer = NONE
        server.turns = _merged(requests, server.turns, request.next_turn)


@compiled_in_place
def _merged(requests: Table, one: int, other: int) -> int:
    """Of two skew heaps by `at`, whose branches are `older` and `newer`."""
    root = parent = NONE
    while one != NONE or other != NONE:
        if one == NONE or (other != NONE and requests[other].at < requests[one].at):
            one, other = other, one
        if parent == NONE:
            root = one
        else:
            requests[parent].older = one
        if other == NONE:
            break
        parent, one = one, requests[one].newer
        requests[parent].newer = requests[parent].older
    return root
