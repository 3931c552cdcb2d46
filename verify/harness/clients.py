"""Clients that speak to an engine, or to a daemon, in plain JSON."""

import itertools
import random
import statistics
from collections import defaultdict
from dataclasses import dataclass

import httpx

from aginfer.protocol import TOKEN_HEADER
from harness.processes import TOKEN
from harness.stages import until

PROBED = {"token_ids_logprob": list(range(100, 116))}


def tokens(count, seed=None):
    """A prompt. Unseeded, it is one that no engine has on its disk."""
    rng = random.Random(seed)
    return [rng.randrange(100, 40000) for _ in range(count)]


def greedy(new_tokens):
    """Sampling parameters for a repeatable reply of exactly this length."""
    return {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}


@dataclass
class Answer:
    ids: list[int]
    logprobs: list[float]
    hits: dict[str, int]
    headers: httpx.Headers
    verify_steps: int | None = None
    """Under speculative decoding. There are more if the draft model guesses worse."""
    probes: list[float] | None = None
    """The logprobs of PROBED's tokens in the first place, if they were asked for."""

    @classmethod
    def of(cls, meta, headers=None):
        details = meta.get("cached_tokens_details") or {}
        names = {"device": "hbm", "host": "dram", "storage": "disk"}
        hits = {tier: details[name] for name, tier in names.items() if details.get(name)}
        logprobs, ids, _ = zip(*meta["output_token_logprobs"], strict=True)
        probes = [logprob for logprob, *_ in (meta.get("output_token_ids_logprobs") or [[]])[0]]
        return cls(list(ids), list(logprobs), hits, headers, meta.get("spec_verify_ct"), probes)

    @property
    def cached(self):
        return sum(self.hits.values())

    def same_as(self, other, tolerance=2e-3):
        """Logprobs show damage that is too small to change a greedy token. Batching moves them a little."""
        pairs = zip(self.logprobs, other.logprobs, strict=True)
        return self.ids == other.ids and all(abs(mine - theirs) <= tolerance for mine, theirs in pairs)

    def distance(self, other):
        """For coded KV, under which a near tie may go to another token."""
        return statistics.fmean(abs(mine - theirs) for mine, theirs in zip(self.probes, other.probes, strict=True))


class Client(httpx.AsyncClient):
    keepalive_s = 2

    def __init__(self, url, token=TOKEN, **options):
        limits = httpx.Limits(max_connections=None, keepalive_expiry=self.keepalive_s)
        super().__init__(base_url=url, timeout=120, trust_env=False, limits=limits, **options)
        if token:
            self.headers.setdefault(TOKEN_HEADER, token)

    async def call(self, method, path, body=None):
        reply = await self.request(method, path, json=body)
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply.json()

    async def turn(self, program, prompt, new_tokens=6, **fields):
        body = {"input_ids": prompt, "sampling_params": greedy(new_tokens), "return_logprob": True} | fields
        reply = await self.post("/generate", json=body, headers={"x-aginfer-program": program} if program else {})
        assert reply.status_code == 200, reply.text
        return Answer.of(reply.json()["meta_info"], reply.headers)


class EngineClient(Client):
    _batch_ids = itertools.count()
    _hinted = defaultdict(set)
    """By engine. No state shows a hint for a program that has no KV, and it would outlive its stage."""

    async def state(self):
        return await self.call("GET", "/aginfer/state")

    async def tier(self, name):
        return (await self.state())["ranks"][0]["tiers"][name]

    async def units(self, program=None):
        ranks = (await self.state())["ranks"]
        units = [unit | {"rank": rank["rank"]} for rank in ranks for unit in rank["units"]]
        return [unit for unit in units if program is None or program in unit["programs"]]

    async def resident(self, program, tiers=("hbm", "dram")):
        return sum(unit["tokens"] for unit in await self.units(program) if set(unit["tiers"]) & set(tiers))

    async def migrate(self, *actions, epoch=None):
        """Each action is a unit, the tiers to add and the tiers to remove."""
        body = {
            "batch_id": f"verify-{next(self._batch_ids)}",
            "epoch": epoch or (await self.state())["epoch"],
            "actions": [
                {key: unit[key] for key in ("rank", "hash", "tokens")} | {"add_tiers": add, "remove_tiers": remove}
                for unit, add, remove in actions
            ],
        }
        return await self.call("POST", "/aginfer/migrate", body)

    async def move(self, program, add, remove, *, shared=False):
        """Migrate a program's own units, or its shared ones too, and wait for the copies."""
        await self.settled()
        units = [unit for unit in await self.units(program) if shared or unit["programs"] == [program]]
        units = [unit for unit in units if not remove or set(remove) & set(unit["tiers"])]
        assert units, f"{program} has nothing in {remove}"
        reply = await self.migrate(*((unit, add, remove) for unit in reversed(units)))
        assert not reply["skipped"], reply
        await self.settled()

    async def until_hinted(self, after=0):
        async def has_a_later_stamp():
            return (await self.state())["max_stamp"] > after

        await until(has_a_later_stamp, "a hint has arrived")

    async def hint(self, values, ttl_s=60, stamp=None):
        stamp = (await self.state())["max_stamp"] + 1 if stamp is None else stamp
        hints = [{"program": name, "value": value, "stamp": stamp, "ttl_s": ttl_s} for name, value in values.items()]
        await self.call("PUT", "/aginfer/hints", {"hints": hints})
        self._hinted[self.base_url].update(values)

    async def mark(self, state, *programs):
        await self.call("PUT", "/aginfer/program_paused", {"programs": [{"pid": p, "state": state} for p in programs]})

    async def settled(self):
        async def quiet():
            return not any(
                rank["running"]
                or rank["queued"]
                or any(tier["locked_tokens"] for tier in rank["tiers"].values())
                or any(unit["locked"] for unit in rank["units"])
                for rank in (await self.state())["ranks"]
            )

        await until(quiet, "the engine has nothing running or locked", 60)

    async def flush(self):
        async def flushed():
            return (await self.post("/flush_cache")).is_success

        await until(flushed, "the cache is flushed")

    async def reset(self):
        owners = {program for unit in await self.units() for program in unit["programs"]}
        await self.mark("ended", *owners, *self._hinted.pop(self.base_url, ()), *(await self.state())["paused"])
        await self.call("PUT", "/aginfer/thresholds", {"theta_lo": 0.8, "theta_hi": 0.9, "theta_crit": 0.97})
        await self.flush()
