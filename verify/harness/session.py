"""Plays the model for one real client, through a list of steps."""

import contextlib
from dataclasses import dataclass, replace

from harness.scripted import Say, streamed
from harness.stages import until

TASK, SUBTASK, ANSWER = "Count the walruses.", "Find the narwhals.", "There are nine."
COMMAND, PRINTED = "echo tusk''s", "tusks"
SUMMARY = "<summary>\n## Objective\n- Some were counted.\n</summary>"


@dataclass
class Seen:
    kind: str
    program: str
    text: str
    waited_s: float
    prompt_tokens: int
    """What the reply says of it. No two of a session's are alike, so each finds its line in a recording."""


class Session:
    def __init__(self, client, *steps):
        """A step is a Say, or a function from the request's text to one."""
        self._client, self._steps = client, list(steps)
        self.seen = []

    def of_kind(self, kind):
        return [seen for seen in self.seen if seen.kind == kind]

    async def answer(self, request):
        text, body = await request.text(), await request.json()
        if self._client.asks_for_a_summary in text:
            kind, say = "summary", Say(SUMMARY)
        elif not body.get("tools"):
            kind, say = "title", Say("Walruses")
        elif SUBTASK in text and TASK not in text and "Some were counted" not in text:
            kind, say = "subagent", Say("Found.") if PRINTED in text else self._client.run_command(COMMAND)
        else:
            kind, say = "main", self._steps.pop(0) if self._steps else Say(ANSWER)
        say = say(text) if callable(say) else say
        tokens = say.prompt_tokens or len(text) // 400 * 100 + len(self.seen)
        waited_s = int(request.headers["x-aginfer-wait-ms"]) / 1000
        program, *_ = request.headers["x-aginfer-program"].split()
        self.seen.append(Seen(kind, program, text, waited_s, tokens))
        return streamed(request.path, replace(say, prompt_tokens=tokens))

    @contextlib.asynccontextmanager
    async def running(self, url, timeout_s=120):
        """After the block, the client must come to the answer."""
        with self._client.start(str(url).rstrip("/"), TASK) as process:
            yield
            await until(lambda: not process.alive, f"{self._client} ends", timeout_s)
            assert ANSWER in process.log and not self._steps, [seen.kind for seen in self.seen]
