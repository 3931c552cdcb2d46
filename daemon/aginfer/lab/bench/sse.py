"""Server-sent events, from bytes cut anywhere."""


class EventParser:
    def __init__(self) -> None:
        self._partial = b""
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        # A cut between CR and LF must not read as two line ends.
        skip = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = (self._partial + chunk[skip:]).splitlines(keepends=True)
        self._partial = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].rstrip(b"\r\n").removeprefix(b" "))
            elif not line.rstrip(b"\r\n"):
                if data := b"\n".join(self._data):
                    events.append(data)
                self._data = []
        return events
