import asyncio
import random

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.parser import text_string_to_metric_families

from aginfer.scheduler.programs import Outcome, Terms, TrafficClass
from aginfer.status import metrics as metrics_module
from aginfer.status.class_counts import _BUCKETS_S
from aginfer.status.metrics import Metrics
from page_world import PageWorld


def test_a_thousand_classes_are_exposed_in_small_steps_and_each_family_once(monkeypatch):
    metrics, render, steps = Metrics(), metrics_module.generate_latest, [0]
    for number in range(1000):
        metrics.add_class(f"class-{number}")

    def counted(piece):
        steps[-1] += len(piece.family.samples)
        return render(piece)

    async def scrape():
        scraping = asyncio.create_task(metrics.exposition())
        while not scraping.done():
            await asyncio.sleep(0)
            steps.append(0)
            metrics.add_class(f"reloaded-{len(steps)}")
        return scraping.result().decode().splitlines()

    monkeypatch.setattr(metrics_module, "generate_latest", counted)
    lines = asyncio.run(scrape())
    assert len(lines) == len(set(lines)) and max(steps) < 1000
    assert sum('class="class-' in line for line in lines) == 1000 * (3 * 22 + 4 + 2)
    names = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    assert len(names) == len(set(names))


def test_a_classes_waits_read_as_the_librarys_histogram_would():
    metrics, registry, rng = Metrics(), CollectorRegistry(), random.Random(0)
    name = "aginfer_first_token_seconds"
    reference = Histogram(name, "", ["class", "outcome"], registry=registry, buckets=_BUCKETS_S)
    for wait_s in (0, 1, 2.5, 2400, 1e6, *(rng.expovariate(0.02) for _ in range(200))):
        metrics.classes.of("a").waits["served"].observe(wait_s)
        reference.labels("a", "served").observe(wait_s)
    (family,) = (
        f for f in text_string_to_metric_families(asyncio.run(metrics.exposition()).decode()) if f.name == name
    )
    assert all(sample in family.samples for sample in next(iter(registry.collect())).samples)


def test_only_a_batchs_turns_that_never_left_the_gate_are_deferred():
    world, batch = PageWorld(), Terms(TrafficClass("batch", 600))
    world.count_turn(world.arrive("a", 100, terms=batch), None, "too many are waiting")
    world.count_turn(world.run("b", 100, terms=batch), None, "the engine answered 500")
    world.count_turn(world.run("c", 100, terms=batch), Outcome())
    world.count_turn(world.arrive("d", 100, terms=Terms(TrafficClass("slow", 599))), None, "the line is full")
    counts = world.metrics.classes.by_name
    assert counts["batch"].turns == {"served": 1, "unserved": 1, "deferred": 1, "moved": 0}
    assert counts["slow"].turns["unserved"] == 1
    assert world.metrics.history.open.failures == {"the engine answered 500": 1, "the line is full": 1}
