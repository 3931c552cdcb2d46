import random

import pytest

from aginfer.link.queue import LAPSE_S, IntentQueue
from aginfer.protocol import ENDPOINTS, Hint, Mark, Migration


def hint(program="p", stamp=1):
    return Hint(program, float(stamp), stamp, 60)


def migration(name="u", tokens=16):
    return Migration(hash=name, tokens=tokens, remove_tiers=("hbm",))


def test_highest_stamp_wins_even_against_a_batch_that_returns():
    queue = IntentQueue(30)
    queue.put_hints([hint(stamp=5), hint(stamp=4)], 0)
    batch = queue.take("hints", 0)
    queue.put_hints([hint(stamp=3)], 1)
    queue.failed(batch)
    assert queue.take("hints", 1).orders == [hint(stamp=5)]


def test_a_failed_mark_yields_to_a_later_one():
    queue = IntentQueue(30)
    queue.put_marks([Mark("p", "paused")], 0)
    batch = queue.take("program_paused", 0)
    queue.put_marks([Mark("p", "active")], 5)
    queue.failed(batch)
    assert queue.oldest_age_s(6) == 6
    assert queue.take("program_paused", 6).orders == [Mark("p", "active")]


def test_only_one_batch_is_out():
    queue = IntentQueue(30)
    queue.put_hints([hint()], 0)
    queue.take("hints", 0)
    assert queue.oldest_age_s(100) == 100
    with pytest.raises(RuntimeError):
        queue.take("migrate", 0)


def test_lapsed_work_hands_its_age_on_until_the_queue_is_empty():
    queue = IntentQueue(30)
    for second in range(0, 301, 20):
        queue.put_hints([hint(f"p{second}")], second)
        queue.expire(second)
    assert (len(queue), queue.oldest_age_s(300)) == (2, 300)
    queue.expire(331)
    queue.put_hints([hint()], 340)
    assert queue.oldest_age_s(341) == 1


def test_a_new_epoch_voids_waiting_migrations():
    queue = IntentQueue(30)
    queue.put_migrations("old", [migration("a")], 0)
    queue.put_migrations("new", [migration("b")], 1)
    batch = queue.take("migrate", 1)
    assert (batch.epoch, batch.orders, queue.oldest_age_s(2)) == ("new", [migration("b")], 2)


@pytest.mark.parametrize("seed", range(40))
def test_random_histories_match_a_plain_model(seed):
    """The model is a log of every undelivered order. A batch must be that log, reduced to one order a key."""
    rng, queue, now = random.Random(seed), IntentQueue(10), 0.0
    log = {endpoint: [] for endpoint in ENDPOINTS}
    out, busy_since = None, None

    def winners(endpoint):
        best = {}
        for key, order, at in log[endpoint]:
            if endpoint != "hints" or key not in best or order.stamp >= best[key][0].stamp:
                best[key] = order, at
        return best

    for step in range(300):
        now += rng.choice([0, 0.1, 1, 12])
        queue.expire(now)
        for endpoint in ENDPOINTS:
            limit_s = 10 if endpoint == "migrate" else LAPSE_S
            live = {key for key, (_, at) in winners(endpoint).items() if now - at <= limit_s}
            log[endpoint] = [entry for entry in log[endpoint] if entry[0] in live]
        if not queue:
            busy_since = None
        key, action = f"k{rng.randrange(4)}", rng.randrange(5)
        if action == 0:
            log["hints"].append((key, order := hint(key, rng.randrange(20)), now))
            queue.put_hints([order], now)
        elif action == 1:
            log["migrate"].append((key, order := migration(key, step), now))
            queue.put_migrations("e", [order], now)
        elif action == 2:
            log["program_paused"].append((key, order := Mark(key, rng.choice(["paused", "active", "ended"])), now))
            queue.put_marks([order], now)
        elif out is None:
            endpoint = rng.choice(ENDPOINTS)
            batch = queue.take(endpoint, now)
            assert set(batch.orders if batch else ()) == {order for order, _ in winners(endpoint).values()}
            out, log[endpoint] = batch and (batch, log[endpoint]), []
        else:
            (batch, entries), out = out, None
            if rng.random() < 0.3:
                queue.delivered()
                busy_since = "unknown"
            else:
                queue.failed(batch)
                log[batch.endpoint][:0] = entries if batch.endpoint != "migrate" else []

        assert len(queue) == sum(len(winners(endpoint)) for endpoint in ENDPOINTS) + (len(out[0].orders) if out else 0)
        if not queue:
            busy_since = None
            assert queue.oldest_age_s(now) == 0
        elif busy_since != "unknown":
            # With nothing delivered, the age runs from when the queue was last empty.
            busy_since = now if busy_since is None else busy_since
            assert queue.oldest_age_s(now) == pytest.approx(now - busy_since)
