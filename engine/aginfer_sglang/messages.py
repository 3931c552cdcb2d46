"""What the HTTP processes and the schedulers say to each other.

All state is on the schedulers' side, so any number of HTTP processes can serve the routes. Tensor-parallel ranks must
act alike at the same step, so they read no clock: each command says what time it is.
"""

from msgspec import Struct

from aginfer.protocol import Event, Hint, Mark, MigrateReply, Migration, RankState, Thresholds

MAX_CONTEXTS = 20_000
"""Past this the longest-idle context is released, so that memory is bounded even with no daemon to end them."""


class Report(Struct, tag=True):
    with_units: bool


class PutHints(Struct, tag=True):
    hints: list[Hint]


class PutMarks(Struct, tag=True):
    marks: list[Mark]


class PutThresholds(Struct, tag=True):
    thresholds: Thresholds
    unless_set: bool = False


class Migrate(Struct, tag=True):
    batch_id: str | int
    generations: list[int]
    actions: list[Migration]


Command = Report | PutHints | PutMarks | PutThresholds | Migrate


class Order(Struct):
    now: float
    command: Command


class RankReport(Struct, tag=True):
    generation: int
    page_size: int
    bytes_per_token: int
    max_stamp: int
    paused: list[str]
    thresholds: Thresholds
    state: RankState
    events: list[Event]
    """Each is told once, to whichever process asks first."""


class Migrated(Struct, tag=True):
    reply: MigrateReply


Answer = RankReport | Migrated | None
