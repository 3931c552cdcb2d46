"""What an operator should know of one program."""

from aginfer.scheduler.model import Program


def note_on(program: Program) -> str | None:
    if failures := program.trail.failures:
        turns = "turn" if failures == 1 else f"{failures} turns"
        return f"its latest {turns} failed: {program.trail.failure}"
    if program.rewrites:
        return "its latest turn changed the start of its prompt, which defeats the cache"
    if (reuse := program.main.reuse) < 1:
        return (
            f"its turns only append, yet the engine finds {reuse:.0%} of them cached: "
            "the chat template may rewrite earlier turns, as by dropping old reasoning"
        )
    return None
