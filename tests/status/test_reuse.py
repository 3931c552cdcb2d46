"""What is said of rebuilds, for agents whose true hits are known, on engines that tell more or less of them."""

import random
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from aginfer.link.queue import IntentQueue
from aginfer.link.sources import EstimatedView
from aginfer.link.stock import Counts
from aginfer.protocol import Work
from aginfer.proxy.fingerprint import Fingerprint
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.programs import Outcome
from aginfer.scheduler.shadow import CacheSize
from aginfer.status.health import Health
from aginfer.status.metrics import Gauges
from aginfer.status.programs import overview
from page_world import PageWorld

TOKEN_S = 1e-5
HIT_FIGURES = {"cached_tokens", "recomputed_tokens", "rebuild_seconds"}


class Stock(PageWorld):
    """A daemon that observes an engine with no plugin. Turns queue there, and several are open at once."""

    def __init__(self, *, has_totals=True, usage=True, says_cached=False, scale=1.0, reports_hits=False):
        self.has_totals, self.usage, self.says_cached, self.scale = has_totals, usage, says_cached, scale
        self.reports_hits, self.counts, self.counted_at = reports_hits, None, 0.0
        self.requests = self.received = self.computed = self.recomputed = self.prompts = 0
        super().__init__()
        self.loop.mode, self.policy.costs = "observe", CostModel()
        self.loop.shadow.start_over(CacheSize(10**6, 0))
        self.elapse(2)
        self.sender.consecutive_failures = 0
        self.metrics.registry.register(Gauges(self.loop, IntentQueue(1), self.sender, self.metrics, list))

    def decide(self, at=None):
        self.clock.now = now = at or self.clock.now
        if self.has_totals and now - self.counted_at >= 2:
            prefill = Work(self.requests, self.computed, 0, self.computed * TOKEN_S)
            self.counts, self.counted_at = (
                Counts(requests=self.requests, prompt_tokens=self.received, prefill=prefill),
                now,
            )
        state = self.loop.shadow.state()
        view = EstimatedView(state, now, self.counts, self.counted_at, self.reports_hits)
        view.real_sizes = self.loop.shadow.real_sizes
        self.loop.on_view(view)

    def load_with(self, miss_share, *, turns=240, agents=12, others=False, other_every=1, probes=0, seed=0):
        rng, sizes, queued, running = random.Random(seed), {}, [], []
        for number in range(turns + agents):
            if number < turns:
                name = f"agent-{number % agents}"
                repeated = sizes.get(name, 0)
                sizes[name] = (repeated or 5000) + rng.randrange(100, 900)
                turn = self.arrive(name, sizes[name])
                turn.prompt_tokens, turn.repeated_tokens = sizes[name], repeated
                self.tracker.admit(turn, 0, self.clock.now)
                queued.append(turn)
                other_requests = others and number % other_every == 0
                self.requests += 1 + other_requests + probes
                self.received += round(self.scale * turn.prompt_tokens) + other_requests * 9000 + probes
                self.computed += other_requests * 9000 + probes
            if queued[4:] or (queued and number >= turns):
                turn = queued.pop(0)
                tokens, repeated = (round(self.scale * each) for each in (turn.prompt_tokens, turn.repeated_tokens))
                cached = 0 if rng.random() < miss_share else repeated
                self.computed, self.prompts = self.computed + tokens - cached, self.prompts + tokens
                self.recomputed += repeated - cached
                running.append(
                    (turn, Outcome("", "", tokens, 9, cached * self.says_cached) if self.usage else Outcome())
                )
            if running[3:] or (running and number >= turns):
                self.loop.finish(*running[0])
                self.count_turn(*running.pop(0))
            self.elapse(1)
        self.elapse(4)
        return self

    def series(self):
        lines = generate_latest(self.metrics.registry).decode().splitlines()
        return {line.split()[0].removeprefix("aginfer_"): float(line.split()[1]) for line in lines if line[0] != "#"}

    def health(self):
        return Health(SimpleNamespace(), self.loop, IntentQueue(1), self.sender, self.metrics.reuse).report()

    def check_is_true(self):
        series, page, share = self.series(), self.read(span_s=3600)["rebuilds"], self.recomputed / self.prompts
        shares = series["recomputed_tokens_total"] / series["prompt_tokens_total"], page["token_share"]
        shares += (overview(self.loop, self.metrics.reuse, self.clock.now)["recomputed_share"],)
        assert shares == pytest.approx((share,) * 3, rel=0.05, abs=0.003)
        assert series["prompt_tokens_total"] == pytest.approx(self.prompts, rel=0.02)
        assert not HIT_FIGURES & self.health()["unknown"].keys()
        if self.has_totals:
            seconds = series["rebuild_seconds_total"], page["seconds"]
            assert seconds == pytest.approx((self.recomputed * TOKEN_S,) * 2, rel=0.05, abs=0.1)

    def check_is_unknown(self, remedy):
        series, page, summary = self.series(), self.read(), overview(self.loop, self.metrics.reuse, self.clock.now)
        for figure in HIT_FIGURES:
            assert f"{figure}_total" not in series and series[f'figure_unknown{{figure="{figure}"}}'] == 1
            assert remedy in self.health()["unknown"][figure] and remedy in summary["unknown"][figure]
        assert not [name for name in series if name.startswith("tier_hit_tokens")]
        assert (summary["recomputed_share"], summary["tiers"]["hbm"]["hit_tokens"]) == (None, None)
        assert [page["rebuilds"][name] for name in ("share", "seconds", "token_share")] == [None] * 3
        assert remedy in page["rebuilds"]["unknown"] and remedy in page["next_steps"][0].detail
        assert page["tiers"][0]["hit_share"] is None


@pytest.mark.parametrize("miss_share", [0, 0.3, 1])
@pytest.mark.parametrize(
    "replies", [{"says_cached": True}, {}, {"usage": False, "scale": 1.4}, {"usage": False, "scale": 0.7}], ids=str
)
def test_an_engines_totals_tell_what_its_replies_do_not(replies, miss_share):
    Stock(**replies).load_with(miss_share).check_is_true()


def test_the_totals_stay_true_over_a_long_run_that_turns_from_health_to_thrashing():
    world = Stock(usage=False, scale=1.2).load_with(0, turns=480, agents=48)
    world.load_with(0.8, turns=480, agents=48).check_is_true()


def test_health_checks_are_not_taken_for_other_clients():
    Stock(usage=False, scale=1.1).load_with(0.5, probes=2).check_is_true()


@pytest.mark.parametrize("miss_share", [0, 1])
@pytest.mark.parametrize("usage", [True, False])
def test_with_no_word_from_the_engine_rebuilds_are_unknown_everywhere(usage, miss_share):
    Stock(has_totals=False, usage=usage).load_with(miss_share).check_is_unknown("--enable-cache-report")


@pytest.mark.parametrize("usage", [True, False])
def test_what_other_clients_compute_is_not_taken_for_rebuilds(usage):
    Stock(usage=usage).load_with(0, others=True).check_is_unknown("through the daemon")


@pytest.mark.parametrize("other_every", [5, 8])
def test_a_few_requests_of_other_clients_are_noticed_by_their_tokens(other_every):
    Stock().load_with(0, others=True, other_every=other_every).check_is_unknown("through the daemon")


@pytest.mark.parametrize("scale", [3.0, 1.2345671, 0.2500001])
def test_the_tiers_are_shown_at_the_engines_size_whatever_the_daemon_makes_of_it(scale):
    world = Stock().load_with(0, turns=12)
    world.loop.shadow.scale = scale
    world.elapse(4)
    shown = overview(world.loop, world.metrics.reuse, 0)["tiers"]["hbm"]["capacity_tokens"]
    assert shown == world.series()['tier_capacity_tokens{rank="0",tier="hbm"}'] == 10**6


@pytest.mark.parametrize("miss_share", [0, 0.3])
def test_replies_that_report_hits_need_no_totals(miss_share):
    Stock(has_totals=False, says_cached=True).load_with(miss_share).check_is_true()
    Stock(says_cached=True).load_with(miss_share, others=True).check_is_true()


def test_where_every_turn_misses_an_engine_that_is_set_to_report_hits_is_believed():
    world = Stock(has_totals=False, says_cached=True, reports_hits=True).load_with(1)
    world.check_is_true()
    # The engine prefilled one turn a second, nearly all of it a rebuild, and each waited seven.
    assert world.series()["rebuild_seconds_total"] == pytest.approx(240 * world.recomputed / world.prompts, rel=0.25)


def test_tokens_that_nothing_counts_are_unknown():
    world = Stock(has_totals=False, usage=False).load_with(0, turns=24)
    assert not {"prompt_tokens_total", "output_tokens_total", "engine_output_tokens_total"} & world.series().keys()
    assert (
        world.read()["throughput"]["tokens_per_s"] is None and "include_usage" in world.read()["throughput"]["unknown"]
    )


def test_the_load_is_unknown_while_observing():
    world = Stock()
    health = world.health()
    assert (health["load"], health["state"], health["expected_wait_s"], health["level"]) == (
        None,
        "unknown",
        None,
        "gated",
    )
    assert "active" in health["unknown"]["load"] and not {"load", "expected_wait_seconds"} & world.series().keys()


def test_before_the_engine_has_answered_its_level_and_load_are_unknown():
    world = Stock()
    world.loop.on_failed_reading(is_lasting=True)
    health, summary = world.health(), overview(world.loop, world.metrics.reuse, 0)
    assert (health["status"], health["level"], health["load"]) == ("degraded", None, None)
    assert (summary["level"], summary["prompt_tokens"]) == (None, None) and {"level", "load"} <= health[
        "unknown"
    ].keys()


@pytest.mark.parametrize(
    ("reported", "mode", "found_tokens"),
    [([1000], "active", 1000), ([5000, 0], "active", 0), ([0], "active", 4000), ([0], "observe", None)],
)
def test_with_the_plugin_a_reply_that_says_nothing_found_what_the_gate_saw(reported, mode, found_tokens):
    world = PageWorld()
    world.serve("a", 5000)
    turn, world.loop.mode = world.run("a", 9000), mode
    turn.cached_tokens, turn.repeated_tokens = 4000, 5000
    for cached_tokens in reported:
        world.count_turn(turn, Outcome(prompt_tokens=9000, cached_tokens=cached_tokens))
    world.elapse(10)
    share = None if found_tokens is None else pytest.approx(world.policy.costs.prefill_s(found_tokens, 5000) / 10, 0.01)
    assert world.read()["rebuilds"]["share"] == share


@pytest.mark.parametrize(("system_bytes", "cached_tokens"), [(0, 0), (4096, 1024)])
def test_first_turns_are_taken_to_share_only_what_is_seen_to_be_shared(system_bytes, cached_tokens):
    world = Stock()
    for number in range(2):
        turn = world.tracker.arrive(f"p{number}", Fingerprint(b"s" * system_bytes + b"%d" % number * 800), 0)
        world.tracker.admit(turn, 0, world.clock.now)
        world.requests, world.received = world.requests + 1, world.received + turn.prompt_tokens
        world.computed += turn.prompt_tokens - number * cached_tokens
        world.loop.finish(turn, Outcome())
        world.count_turn(turn, Outcome())
    world.elapse(4)
    assert (world.series()["cached_tokens_total"], world.series()["recomputed_tokens_total"]) == (cached_tokens, 0)


def test_a_count_of_output_stays_when_replies_stop_giving_usage_and_is_marked_as_partial():
    world = Stock(has_totals=False).load_with(0, turns=12)
    world.usage = False
    series = world.load_with(0, turns=12).series()
    assert (series["output_tokens_total"], series['figure_unknown{figure="output_tokens"}']) == (12 * 9, 1)
