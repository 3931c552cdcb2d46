"""The held turns that a pass looks at, so that thousands more cost it next to nothing."""

from dataclasses import dataclass

from aginfer.policy.needs import small_turn_tokens
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Turn
from aginfer.programs.tracker import Tracker


@dataclass(frozen=True)
class Line:
    """In each part, the turns of a rank are oldest first."""

    front: list[Turn]
    back: list[Turn]
    """Cold turns with no KV to rank, mark or read, which wait until they are among the oldest."""


def line_up(view: EngineView, tracker: Tracker, settings: PolicySettings) -> Line:
    turns = list(tracker.held)
    line = Line(turns[: settings.front_turns], [])
    owned, read_at = view.owned_tokens, view.read_at
    small_tokens = max(small_turn_tokens(rank, settings) for rank in view.state.ranks)
    for turn in turns[settings.front_turns :]:
        program = turn.program
        if turn.prompt_tokens <= small_tokens or program.id in owned or program.served_at >= read_at:
            line.front.append(turn)
        else:
            line.back.append(turn)
    # They all have one home, and a rank with nothing in the front would not be looked at, even if it were idle.
    if line.back and all(view.home(turn.program) is not view.home(line.back[0].program) for turn in line.front):
        line.front.append(line.back.pop(0))
    return line
