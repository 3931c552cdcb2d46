"""What each key has used in each class since the daemon started, and how far each class has got."""

import time
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import get_args

from aginfer.proxy.errors import Ending
from aginfer.proxy.journal import Entry, TurnRecord
from aginfer.scheduler.programs import TrafficClass
from aginfer.scheduler.tracker import Tracker

MOST_KEYS = 2000
OTHER_KEYS = "other"
"""Stands for unlisted keys past the limit. Without an engine key, a client may make up a new one for each request."""
_FIGURES = "prompt_tokens", "cached_tokens", "output_tokens", "gpu_seconds"
_ENDINGS = get_args(Ending)


class _Sums:
    __slots__ = "guessed_output_tokens", "guessed_prompt_tokens", "sums", "turns", "uncounted"

    def __init__(self) -> None:
        self.turns: dict[str, int] = dict.fromkeys(_ENDINGS, 0)
        self.sums: list[float] = [0] * len(_FIGURES)
        self.uncounted = [0] * len(_FIGURES)
        """The turns that the engine worked on, and that each sum lacks."""
        self.guessed_prompt_tokens = self.guessed_output_tokens = 0

    def add(self, record: TurnRecord, entry: Entry) -> None:
        self.turns[record.outcome] += 1
        if (turn := entry.turn) is None or turn.admitted_at is None:
            return
        # The engine did nothing for a turn that it refused, or that never reached it.
        if record.outcome == "failed" and record.status != 200 and not turn.events:
            return
        for index, value in enumerate((record.prompt_tokens, record.cached_tokens, record.output_tokens, record.gpu_s)):
            if value is None:
                self.uncounted[index] += 1
            else:
                self.sums[index] += value
        if record.prompt_tokens is None:
            self.guessed_prompt_tokens += turn.prompt_tokens
        if record.output_tokens is None:
            self.guessed_output_tokens += turn.events

    def shown(self) -> dict[str, object]:
        """A sum that lacks some turns, and has nothing from the others, is not known."""
        figures = zip(_FIGURES, self.sums, self.uncounted, strict=True)
        return {
            "turns": self.turns,
            **{name: None if lacking and not total else round(total, 3) for name, total, lacking in figures},
            "uncounted_turns": dict(zip(_FIGURES, self.uncounted, strict=True)),
            "uncounted_estimate": {
                "prompt_tokens": self.guessed_prompt_tokens,
                "output_tokens": self.guessed_output_tokens,
            },
        }


class Usage:
    def __init__(self) -> None:
        self._since = datetime.now(UTC)
        self._by_class: dict[str, _Sums] = {}
        self._by_key: dict[tuple[str, str], _Sums] = {}

    def add(self, record: TurnRecord, entry: Entry) -> None:
        """A request that was refused before its body was read has no class, and has used nothing."""
        if (name := record.class_name) is None or (caller := entry.caller) is None:
            return
        key, is_listed = caller.key_digest, caller.traffic_class is not None
        if (key, name) not in self._by_key and len(self._by_key) >= MOST_KEYS and not is_listed:
            key = OTHER_KEYS
        (self._by_class.get(name) or self._by_class.setdefault(name, _Sums())).add(record, entry)
        (self._by_key.get((key, name)) or self._by_key.setdefault((key, name), _Sums())).add(record, entry)

    def class_names(self, classes: Iterable[TrafficClass]) -> list[str]:
        """One that a reload has removed keeps what it used."""
        return list(dict.fromkeys([*(each.name for each in classes), *self._by_class]))

    def report(self, tracker: Tracker, names: list[str], key: str | None) -> dict[str, object]:
        now, wanted = time.monotonic(), set(names)
        held = Counter(turn.terms.traffic_class.name for turn in tracker.held)
        running = Counter(turn.terms.traffic_class.name for turn in tracker.in_engine)
        oldest = {turn.terms.traffic_class.name: turn for turn in reversed(tracker.held)}
        return {
            "since": self._since,
            "now": datetime.now(UTC),
            "classes": [
                {
                    "class": name,
                    "held": held[name],
                    "running": running[name],
                    "longest_held_s": round(now - oldest[name].arrived_at, 1) if name in oldest else 0.0,
                    **(self._by_class.get(name) or _Sums()).shown(),
                }
                for name in names
            ],
            "keys": [
                {"key": digest, "class": name, **sums.shown()}
                for (digest, name), sums in self._by_key.items()
                if name in wanted and key in (None, digest)
            ],
        }
