"""Migration checks that several harnesses run, each on its own kind of engine."""

import asyncio
import random

from harness.clients import tokens

DOWN, UP = (["dram"], ["hbm"]), (["hbm"], ["dram"])
TO_DISK, FROM_DISK = (["disk"], ["hbm", "dram"]), (["dram"], [])
DROP = ([], ["hbm", "dram", "disk"])
_MOST_ROUNDS = 8


class Pair:
    """Two programs that share a system prompt. `check` repeats one's turn and compares it with an HBM hit."""

    def __init__(self, engine, system_tokens, own_tokens=640):
        self.engine, self.system_tokens, self.own_tokens = engine, system_tokens, own_tokens
        system = tokens(system_tokens)
        # The odd tokens at the end stay out of the cache, so every repeat computes the same few.
        self.prompt, self._other = system + tokens(own_tokens + 3), system + tokens(own_tokens + 3)

    async def start(self):
        self._drafts = (await self.engine.call("GET", "/server_info"))["speculative_algorithm"]
        if self._drafts == "EAGLE":
            # Its cache is keyed by pairs of tokens, so a shared prefix takes one more.
            self._other[self.system_tokens] = self.prompt[self.system_tokens]
        first = await self.engine.turn("a", self.prompt)
        assert first.cached == 0
        self.other_answer = await self.engine.turn("b", self._other)
        self.reference = await self.engine.turn("a", self.prompt)
        assert self.reference.hits == {"hbm": self.system_tokens + self.own_tokens}
        altered = await self.engine.turn(None, tokens(len(self.prompt) - 3) + self.prompt[-3:])
        assert not altered.same_as(self.reference), "this model's answer does not depend on its KV"
        return self

    async def check(self, own_tier, system_tier="hbm"):
        answer = await self.engine.turn("a", self.prompt)
        expected = {}
        for tier, count in ((system_tier, self.system_tokens), (own_tier, self.own_tokens)):
            if tier and count:
                expected[tier] = expected.get(tier, 0) + count
        assert answer.hits == expected, f"hits {answer.hits}, expected {expected}"
        assert answer.same_as(self.reference), f"{answer} differs from {self.reference}"
        # A draft model's KV cannot change the answer, only the number of steps to it.
        assert self._drafts != "STANDALONE" or answer.verify_steps == self.reference.verify_steps < len(answer.ids)

    async def scribble(self):
        """Overwrite freed pages, so that a copy that never happened cannot pass on what was left in them."""
        free = (hbm := await self.engine.tier("hbm"))["capacity_tokens"] - hbm["used_tokens"]
        await self.engine.turn("scribble", tokens(min(free - 256, self.system_tokens + self.own_tokens)), 1)
        await self.engine.move("scribble", *DROP)


async def through_dram(engine, system_tokens, kind=Pair):
    pair = await kind(engine, system_tokens).start()
    await engine.move("a", *DOWN)
    await pair.scribble()
    await pair.check("dram")
    await engine.move("a", *DOWN)
    await pair.scribble()
    await engine.move("a", *UP)
    assert "dram" not in (await engine.units("a"))[-1]["tiers"]
    await pair.check("hbm")
    return pair


async def through_disk(engine, system_tokens, kind=Pair):
    pair = await kind(engine, system_tokens).start()
    await engine.move("a", *TO_DISK)
    assert (await engine.units("a"))[-1]["tiers"] == ["disk"]
    await pair.check("disk")
    await engine.move("a", *DOWN)
    await engine.move("a", ["disk"], ["dram"])
    await engine.move("a", *FROM_DISK)
    assert (await engine.units("a"))[-1]["tiers"] == ["dram", "disk"]
    await pair.check("dram")
    await engine.move("a", *TO_DISK)
    await engine.move("a", ["hbm"], [])
    await pair.check("hbm")
    return pair


def check_accounts(state):
    """What must hold of any state, whatever is in flight."""
    for rank in state["ranks"]:
        units = {}
        for unit in rank["units"]:
            assert unit["hash"] not in units and unit["tiers"] and unit["programs"], unit
            assert unit["tokens"] > 0 and unit["tokens"] % state["page_size"] == 0, unit
            if unit["parent"] is not None:
                parent = units[unit["parent"]]
                assert set(unit["programs"]) <= set(parent["programs"])
                assert "hbm" not in unit["tiers"] or "hbm" in parent["tiers"]
            units[unit["hash"]] = unit
        for name, tier in rank["tiers"].items():
            owned = sum(unit["tokens"] for unit in units.values() if name in unit["tiers"])
            assert 0 <= tier["unowned_tokens"] <= tier["used_tokens"] - owned, (name, tier, owned)
            assert name == "disk" or tier["used_tokens"] <= tier["capacity_tokens"]


async def fuzz(engine, seed, steps, covering=frozenset()):
    """Random turns, migrations, hints and ends, three at a time, over a tree of prompts that outgrows both pools.

    No seed fixes how the three interleave, so further rounds of `steps` follow until it has met all in `covering`.
    """
    rng = random.Random(seed)
    systems = [tokens(length, f"{seed}-system-{length}") for length in (40, 300, 520)]
    prompts = []
    while len(prompts) < 36:
        stem = rng.choice(systems + prompts)
        stem = stem if rng.random() < 0.7 else stem[: rng.randrange(1, len(stem))]
        if len(stem) < 1100:
            prompts.append(stem + tokens(rng.randrange(20, 700), f"{seed}-{len(prompts)}"))
    # Each reference has a cache of its own, so it is computed whole.
    references = [await engine.turn(None, prompt, cache_salt=str(random.random())) for prompt in prompts]
    programs = [f"fuzz-{number}" for number in range(20)]
    counts = {}

    def count(what, times=1):
        counts[what] = counts.get(what, 0) + times

    async def turn(rng):
        index = rng.randrange(len(prompts))
        answer = await engine.turn(rng.choice([*programs, None]), prompts[index])
        assert answer.same_as(references[index]), f"prompt {index} with hits {answer.hits}"
        for tier in answer.hits:
            count(f"{tier} hits")

    async def migrate(rng):
        state = await engine.state()
        check_accounts(state)
        units = [unit | {"rank": rank["rank"]} for rank in state["ranks"] for unit in rank["units"]]
        if rng.random() < 0.5:
            program, kind = rng.choice(programs), rng.choice([DOWN, DOWN, UP, TO_DISK, FROM_DISK, DROP])
            actions = [(unit, *kind) for unit in reversed(units) if program in unit["programs"]]
        else:
            actions = []
            for unit in rng.sample(units, min(len(units), 4)):
                roles = {tier: rng.randrange(3) for tier in ("hbm", "dram", "disk")}
                actions.append((unit, *([tier for tier in roles if roles[tier] == role] for role in (0, 1))))
        reply = await engine.migrate(*actions, epoch=state["epoch"])
        assert len(reply["applied"]) + len(reply["skipped"]) == len(actions)
        count("applied", len(reply["applied"]))
        for skip in reply["skipped"]:
            count(skip["reason"])

    async def hint(rng):
        await engine.hint({name: rng.uniform(-1, 5) for name in rng.sample(programs, 5)}, ttl_s=rng.uniform(0.1, 3))

    async def mark(rng):
        await engine.mark(rng.choice(["paused", "active", "ended"]), rng.choice(programs))

    async def worker(rng):
        for action in rng.choices([turn, migrate, hint, mark], [9, 8, 2, 1], k=steps // 3):
            await action(rng)

    workers = [random.Random(f"{seed}-{number}") for number in range(3)]
    for _ in range(_MOST_ROUNDS):
        await asyncio.gather(*map(worker, workers))
        if covering <= counts.keys():
            break
    assert covering <= counts.keys(), counts
    await engine.settled()

    # With every unit dropped, what is left in each pool must be exactly what the tree calls unowned.
    await engine.migrate(*((unit, *DROP) for unit in reversed(await engine.units())))
    await engine.settled()
    for rank in (await engine.state())["ranks"]:
        assert not rank["units"]
        assert all(tier["used_tokens"] == tier["unowned_tokens"] for tier in rank["tiers"].values())
    await engine.mark("ended", *programs)
    assert counts["applied"] > steps / 20, counts
    return counts


async def check_against_transformers(engine, model):
    """The round trips compare an engine with itself, so they would pass on attention that was always wrong."""
    import torch
    from transformers import AutoModelForCausalLM

    answer = await engine.turn("a", prompt := tokens(1300))
    logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt + answer.ids[:-1]]), logits_to_keep=6)[0]
    expected = logits[0].log_softmax(-1)[range(6), answer.ids]
    assert torch.allclose(torch.tensor(answer.logprobs), expected, atol=2e-3), (answer.logprobs, expected)
