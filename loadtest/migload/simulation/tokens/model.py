"""Token servers behind the seam: their one setting is the limit on sequences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.wording import listing, percent
from migload.load.inputs.asks import Asks, asks_in
from migload.profiles.requests import SeenRequests
from migload.profiles.rows import ProfileRow
from migload.results.folder import Run
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.layout import Slice
from migload.simulation.luck import SLOW_END, Doubt, Luck
from migload.simulation.seam import Answers, Column, Requests, ServerModel, Setting, Tangle
from migload.simulation.tokens.command import SEQUENCES, STEP_TOKENS, limit_in
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit import error_at, slowness
from migload.simulation.tokens.playing import Replica, TokenRequests, Trust, play, play_replicas
from migload.simulation.tokens.traffic import chained, columns_of, recorded, token_requests

# A fit is trusted for batches and prompts up to this many times those that it saw.
_REACH = 2
# At the slow end, texts have this many times the tokens that their size suggests.
_MISCOUNT = 1.5
# A ceiling comes from this many requests, which keeps any batch full for nearly all of the time.
_SATURATING = 20_000
# Nearer to its ceiling, real servers were much slower than any fit of their lighter loads.
_MOST_LOAD = 0.9


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenSetting(Setting):
    model: "TokenServer"
    replica: Replica
    miscount: float = 1.0
    """How many times as many tokens the texts of `data` have as were guessed."""

    def serve(self, requests: Requests, seed: int, timeout_s: float) -> Answers:
        asked = self.asked(requests, self.model.traffic)
        return recorded(asked, play_replicas([self.replica], asked, 0, (), timeout_s), timeout_s)

    def slowed(self, factor: float) -> Self:
        return replace(self, replica=self.replica._replace(times=self.replica.times.slowed(factor)))

    def under(self, luck: Luck) -> Self:
        """The slow end also takes the worse view of all that the profile did not show."""
        setting, row, limits = super().under(luck), self.rows[0], self.replica.limits
        distrust = min(1.0, max(0.0, luck.slowness / SLOW_END))
        seen = (row.seen_batch, row.seen_context_tokens, row.seen_step_tokens, row.seen_prompt_tokens)
        batch, context, step, prompt = (_REACH * (most or math.inf) for most in seen)
        trust = Trust(min(batch, row.batch), context, step, prompt, distrust)
        if distrust and not row.kv_tokens and row.seen_context_tokens:
            least = self.model.longest * (limits.max_batch if limits.split else 1)
            kv_tokens = max(least, round(row.seen_context_tokens / distrust))
            limits = limits._replace(kv_tokens=min(kv_tokens, limits.kv_tokens))
        replica = setting.replica._replace(limits=limits, trust=trust)
        return replace(setting, replica=replica, miscount=_MISCOUNT ** (luck.slowness / SLOW_END))

    def asked(self, requests: Requests, traffic: Mapping[int, Asks]) -> TokenRequests:
        """A prompt whose tokens are a guess is miscounted, but never so that it no longer fits."""
        asked = token_requests(requests, traffic)
        if self.miscount == 1 or not (guessed := [place for place, asks in traffic.items() if asks.data]):
            return asked
        prompts = asked.prompt_tokens
        most = np.maximum(
            prompts, (self.replica.limits.longest - asked.output_tokens) * np.int64(asked.texts)
        )
        scaled = np.minimum(np.ceil(self.miscount * prompts), most)
        return asked._replace(
            prompt_tokens=np.where(np.isin(requests.asks["workload"], guessed), scaled, prompts)
        )

    def ceiling_rps(self, rates: Sequence[float]) -> float:
        """With all that can be cached in the cache, and no request lost to a full one."""
        shares, parts = np.array(rates) / sum(rates), []
        sessions = _SATURATING / (shares @ [asks.mean_turns for asks in self.model.traffic.values()])
        rng = np.random.default_rng(0)
        for asks, share in zip(self.model.traffic.values(), shares, strict=True):
            asked = asks.of(np.resize(rng.permutation(asks.count), round(share * sessions)))
            cached = np.maximum(asked.history_tokens, np.diff(asked.blocks.starts) * asked.blocks.tokens)
            cached *= self.replica.limits.prefix_cache and asks.workload.streams_tokens
            texts = np.full(len(cached), asks.workload.batch)
            parts.append(np.array([asked.prompt_tokens, asked.output_tokens, texts, cached]))
        prompts, outputs, texts, cached = rng.permutation(np.hstack(parts), axis=1)
        requests = TokenRequests(np.zeros(len(prompts)), prompts, outputs, texts, least_cached=cached)
        limits = self.replica.limits
        if limits.engine != "vllm" or cached.any():
            limits = limits.with_endless_cache()
        busy_s = play_replicas([self.replica._replace(limits=limits)], requests, 0, (), math.inf).busy_s[0]
        return sessions / busy_s if busy_s else 0.0

    @property
    def unloaded_s(self) -> float:
        return self._usual_s(1)

    @property
    def loaded_s(self) -> float:
        return self._usual_s(self.replica.limits.max_batch)

    @property
    def work_s(self) -> float:
        return self.unloaded_s * max(asks.mean_turns for asks in self.model.traffic.values())

    def _usual_s(self, count: int) -> float:
        """For the slowest workload's median requests in so many places at once. Each text takes one."""
        limits, times_s = self.replica.limits.with_endless_cache(), []
        for asks in self.model.traffic.values():
            prompt, output = (int(np.median(own)) for own in (asks.history + asks.new_tokens, asks.outputs))
            texts = asks.workload.batch
            requests = TokenRequests(np.zeros(max(1, count // texts)), prompt, output, texts)
            times_s.append(play(limits, self.replica.times, requests).done_s.max())
        return float(max(times_s))


class TokenServer(ServerModel):
    shares = follows = True

    @staticmethod
    def takes(scenario: Scenario, workload: Workload) -> bool:
        return bool(workload.api)

    @cached_property
    def traffic(self) -> dict[int, Asks]:
        """By the workload's place in the scenario."""
        traffic = {self._place(workload): asks_in(self.scenario, workload) for workload in self.workloads}
        for asks in (asks for asks in traffic.values() if asks.images.any()):
            raise BadInput(
                f"'{asks.workload.name}' sends images, and a profile does not show what those cost. Measure "
                "its layouts with `migload compare --target-rate`."
            )
        return traffic

    @cached_property
    def longest(self) -> int:
        """The most tokens in one request, with its answer."""
        return max(int((a.history + a.new_tokens + a.outputs).max()) for a in self.traffic.values())

    @cached_property
    def _mean_lengths(self) -> list[tuple[float, float]]:
        """Of each workload's prompts and answers."""
        return [
            (float(np.mean(a.history + a.new_tokens)) / a.workload.batch, float(np.mean(a.outputs)))
            for a in self.traffic.values()
        ]

    def asks(self, workload: Workload, numbers: NDArray[Any], seed: int) -> Mapping[str, Column]:
        """Another seed than the live run's plays the same sessions in another order, but not a trace's."""
        asks = self.traffic[place := self._place(workload)]
        if seed != self.scenario.seed and not asks.by_row:
            numbers = np.random.default_rng([seed, place]).permutation(asks.count)[numbers % asks.count]
        template = (workload.api == "chat" and self._rows[-1].template_tokens) or 0
        return columns_of(asks, numbers, place) | {"template": template}

    def setting(self, where: Slice, *, emulated: bool) -> Setting:
        return self._limited(where.spec.max_batch if self._adjustable else None)

    def settings(self, within_s: float, max_instances: int | None, *, margin: bool) -> Iterator[Setting]:
        """The profiled limits, the largest first. A lone one is halved, since that can shorten the steps."""
        rows = self._rows
        if not self._adjustable:
            yield self._limited(None, margin=margin)
            return
        for row in reversed(rows):
            for halvings in range(1 if rows[1:] else row.batch.bit_length()):
                yield self._setting(row, row.batch >> halvings, margin=margin)

    def slowdown(self, run: Run, endpoints: Sequence[str], keys: Mapping[str, Any]) -> tuple[float, float]:
        """By the times that clients saw. A server counts as at work for the whole run."""
        records, setting = run.records(), self._limited(keys.get("max_batch"))
        places = [at for at, endpoint in enumerate(run.manifest.endpoints) if endpoint.name in endpoints]
        own = (records.take(records.endpoint == at) for at in places)
        runs = [SeenRequests.of(each, run.scenario.workloads, run.summary.warmup_s) for each in own]
        row = setting.rows[0].model_copy(update={"batch": setting.replica.limits.max_batch})
        spent_s = run.summary.duration_s * len(places)
        return spent_s, spent_s / slowness(row, runs)

    @staticmethod
    def serve_together(tangle: Tangle, seed: int, timeout_s: float) -> Answers:
        settings = [s.setting for s in tangle.servers if isinstance(s.setting, TokenSetting)]
        if len({server.slice for server in tangle.servers}) < len(settings):
            models = listing(list(dict.fromkeys(repr(setting.model.site.model) for setting in settings)))
            raise BadInput(
                f"Servers of {models} share a slice, and a profile does not show how they slow each other. "
                "Give each slices of its own, with `models:` and one server on each."
            )
        traffic = {place: asks for setting in settings for place, asks in setting.model.traffic.items()}
        replicas = [
            s.replica._replace(weight=own.weight) for s, own in zip(settings, tangle.servers, strict=True)
        ]
        asked = settings[0].asked(tangle.requests, traffic)
        asked = chained(asked, tangle.calls) if tangle.calls else asked
        got = play_replicas(replicas, asked, tangle.routes, tangle.choices, timeout_s)
        tangle.routes[:] = got.routes
        np.copyto(tangle.requests.at_s, got.at_s, where=tangle.requests.at_s == np.inf)
        return recorded(asked, got, timeout_s)

    def _place(self, workload: Workload) -> int:
        return [own.name for own in self.scenario.workloads].index(workload.name)

    @property
    def _adjustable(self) -> bool:
        return self.scenario.uses_setting(
            SliceSpec(slice=self.site.slice, models=(self.site.model,)), "max_batch"
        )

    @property
    def _own_limit(self) -> int | None:
        own = self.scenario.own_servers.get(self.site.model)
        return (own and own.max_batch) or limit_in(own, SEQUENCES)

    @cached_property
    def _rows(self) -> list[ProfileRow]:
        """In order of `batch`."""
        rows, name = self.profile.rows_of(self.site), self.profile.name
        if not rows:
            notes = dict.fromkeys(row.note or row.status for row in self.profile.tried(self.site))
            raise BadInput(
                f"{name} shows that {self.site} does not work ({'; '.join(notes)}). Use another slice."
            )
        if not all(row.engine for row in rows):
            raise BadInput(
                f"'{self.workloads[0].name}' calls a token server, and {name} has times of batches for "
                f"{self.site}. Profile that server with `migload profile run`."
            )
        asked = limit_in(self.scenario.own_servers.get(self.site.model), STEP_TOKENS)
        for row in rows:
            # llama.cpp lowers it to fit its context, and an embedder's to that of its pieces.
            lowered = row.engine == "llama.cpp" and row.origin == "measured"
            if (
                asked
                and asked != row.max_batch_tokens
                and not (lowered and asked > (row.max_batch_tokens or 0))
            ):
                raise BadInput(
                    f"The command of '{row.model}' allows {asked:,} tokens in a step, and {name} was made "
                    f"with {row.max_batch_tokens:,}. Times do not carry over between those: profile it again."
                )
        return rows

    def _limited(self, max_batch: int | None, *, margin: bool = True) -> TokenSetting:
        """By default, as the command or else the profile has it. The nearest row above gives its times."""
        rows = self._rows
        wanted = max_batch or self._own_limit or rows[-1].batch
        for row in (row for row in self.profile.tried(self.site) if row.batch == wanted and row not in rows):
            raise BadInput(
                f"{self.profile.name} shows that {self.site} does not work with a max_batch of {wanted} "
                f"({row.note or row.status}). It has {listing([str(row.batch) for row in rows])}."
            )
        return self._setting(
            next((row for row in rows if row.batch >= wanted), rows[-1]), wanted, margin=margin
        )

    def _setting(self, row: ProfileRow, max_batch: int, *, margin: bool) -> TokenSetting:
        limits = EngineLimits.of(row)._replace(max_batch=max_batch)
        refusals = dict(self._refusals(limits))
        error = max(error_at(row, *lengths) for lengths in self._mean_lengths)
        return TokenSetting(
            model=self,
            rows=[row],
            doubt=Doubt.of([row], assume=margin).widened(error),
            keys={"max_batch": max_batch} if self._adjustable else {},
            warnings=[*self._warnings(row, limits), *(why for _, why in refusals.values())],
            most_load=_MOST_LOAD,
            refusals=refusals,
            power=row if row.power_w and row.idle_w else None,
            replica=Replica(limits, StepTimes.of(row)),
        )

    def _refusals(self, limits: EngineLimits) -> Iterator[tuple[str, tuple[float, str]]]:
        for asks in self.traffic.values():
            name, prompts = asks.workload.name, (asks.history + asks.new_tokens) / asks.workload.batch
            if share := float(np.mean(prompts + asks.outputs > limits.longest)):
                why = (
                    f"{percent(share, 1)} of the requests of '{name}' have more than the {limits.longest:,} "
                    f"tokens that {self.site} has room for, and fail. Give it more context, or shorten them."
                )
                yield name, (share, why)

    def _warnings(self, row: ProfileRow, limits: EngineLimits) -> Iterator[str]:
        if limits.max_batch > row.batch:
            yield (
                f"{self.site} allows {limits.max_batch} requests at once, and the profile ends at "
                f"{row.batch}. The slow end gains nothing from more: profile that limit."
            )
        if row.note:
            yield f"{self.site}: {row.note}"
        elif not row.kv_tokens and any(workload.streams_tokens for workload in self.workloads):
            yield f"The profile gives no kv_tokens for {self.site}, so its cache is taken never to fill."
        for asks in self.traffic.values():
            name, prompts = asks.workload.name, (asks.history + asks.new_tokens) / asks.workload.batch
            yield from asks.warnings
            if asks.data:
                yield f"The prompts of '{name}' are counted at four bytes a token, which is a guess."
            longest = np.quantile(prompts, 0.99)
            for what, seen, sent in (
                ("prompts", row.seen_prompt_tokens, longest),
                ("steps", row.seen_step_tokens, min(longest, limits.max_batch_tokens)),
            ):
                if seen and sent > _REACH * seen:
                    yield (
                        f"'{name}' makes {what} of {sent:,.0f} tokens, and the profile saw none over "
                        f"{seen:,}. The slow end allows longer for them: profile such prompts."
                    )
                    break


KIND = TokenServer
