"""Who a turn is from, as far as scheduling cares."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TrafficClass:
    name: str = "default"
    target_wait_s: float | None = None
    """None stands for --target-wait-s."""
    weight: float = 1.0
    """Its share of the GPU when classes compete. The lightest class's waits stretch first."""
    max_running: int | None = None
    """With this many of its turns in the engine, the next is held."""
    max_held: int | None = None
    """With this many held, the next that would be is refused."""


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request is served on."""

    traffic_class: TrafficClass = TrafficClass()
    key: str = ""
    """Stands for the API key. Within a class, keys share the GPU evenly."""
    priority: int = 0
    """Among one key's turns, the higher goes first."""


PLAIN_TERMS = Terms()
