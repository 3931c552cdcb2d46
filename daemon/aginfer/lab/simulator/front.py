"""What stands between the agents and the engine."""

from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.request import Request


class Front:
    """This one passes everything on. Only a bound or a peer may act on what an agent discloses."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def send(self, request: Request) -> None:
        self._engine.submit(request)

    def leave(self, request: Request) -> None:
        """The client of an open request has gone."""
        request.has_left = True

    def disclose_return(self, program: str, at: float) -> None:
        pass

    def disclose_end(self, program: str) -> None:
        pass
