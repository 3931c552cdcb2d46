"""Threads that wait for the disk, so that their callers need not wait for ever."""

import queue
import threading
from collections.abc import Callable, Sequence


class Batch:
    """Jobs that one caller waits for."""

    def __init__(self, size: int) -> None:
        self.results = [False] * size
        self.left = size
        self.is_abandoned = False
        self.changed = threading.Condition()
        self._touching = 0

    def while_wanted(self, action: Callable[[], object]) -> bool:
        """For touching the caller's memory, which it may have put to other use once it has given up."""
        with self.changed:
            if self.is_abandoned:
                return False
            self._touching += 1
        try:
            action()
        finally:
            with self.changed:
                self._touching -= 1
                if self.is_abandoned:
                    self.changed.notify()
        return True

    def abandon(self) -> None:
        """With `changed` held. Once this returns, no job touches the caller's memory."""
        self.is_abandoned = True
        self.changed.wait_for(lambda: not self._touching)


Job = Callable[[Batch], bool]


class IoPool:
    def __init__(self, name: str, threads: int, patience_s: float, on_error: Callable[[Exception], None]) -> None:
        self._patience_s = patience_s
        self._on_error = on_error
        self._jobs: queue.SimpleQueue[tuple[Batch, int, Job]] = queue.SimpleQueue()
        self._abandoned: Batch | None = None
        # An executor's threads would be joined at exit, and a stalled one would keep the engine from ending.
        for _ in range(threads):
            threading.Thread(target=self._work, name=f"aginfer-{name}", daemon=True).start()

    @property
    def is_stalled(self) -> bool:
        return self._abandoned is not None and self._abandoned.left > 0

    def start(self, jobs: Sequence[Job]) -> Batch:
        batch = Batch(len(jobs))
        for index, job in enumerate(jobs):
            self._jobs.put((batch, index, job))
        return batch

    def run(self, jobs: Sequence[Job]) -> list[bool]:
        """Gives up when none has ended for the length of its patience. Those that are left count as failed."""
        batch = self.start(jobs)
        with batch.changed:
            while left := batch.left:
                if not batch.changed.wait(self._patience_s) and batch.left == left:
                    self._abandoned = batch
                    batch.abandon()
                    break
            return list(batch.results)

    def _work(self) -> None:
        while True:
            batch, index, job = self._jobs.get()
            try:
                result = not batch.is_abandoned and job(batch)
            except Exception as error:
                self._on_error(error)
                result = False
            with batch.changed:
                batch.results[index] = result
                batch.left -= 1
                if not batch.left:
                    batch.changed.notify()
