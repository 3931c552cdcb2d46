"""From a request to a program of the tracker's, inferring one where the client names none."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec import Struct

from aginfer.proxy.callers import ANONYMOUS, NO_KEY, Caller
from aginfer.proxy.fingerprint import Fingerprint
from aginfer.proxy.identity import Identity, identify
from aginfer.proxy.inference import Inference
from aginfer.proxy.namespace import namespace_of
from aginfer.proxy.prompt import history_bytes, preamble_bytes
from aginfer.proxy.reply import Reply
from aginfer.proxy.request import RequestFields, Wishes, read_turn
from aginfer.proxy.values import read_scalar, read_value
from aginfer.scheduler.model import Program


@dataclass(frozen=True, slots=True)
class Call:
    """What a request says of itself. It holds none of the body."""

    program_id: str
    parent_id: str | None
    key_digest: str
    is_final: bool
    prompt: Fingerprint
    samples: int
    wishes: Wishes

    def counted_once(self, reply: Reply | None) -> Reply | None:
        """/generate counts the prompt again for each sample, though they all share its KV."""
        if self.samples == 1 or reply is None or reply.prompt_tokens is None:
            return reply
        prompt_tokens, cached_tokens = reply.prompt_tokens // self.samples, (reply.cached_tokens or 0) // self.samples
        return replace(reply, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)


class _Sampling(Struct):
    n: int | None = None
    beam_width: int | None = None


def _samples(fields: RequestFields) -> int:
    """A batch may give its parameters once for each prompt, with the same `n`. A beam search gives one result."""
    given = read_value(fields.sampling_params, _Sampling | list[_Sampling]) or _Sampling()
    sampling: _Sampling = given[0] if isinstance(given, list) else given
    return 1 if (sampling.beam_width or 1) > 1 else max(sampling.n or 1, 1)


class Directory:
    def __init__(self, programs: Mapping[str, Program], engine_has_key: bool = True) -> None:
        self._programs = programs
        self._engine_has_key = engine_has_key
        self._inference = Inference(programs)

    def look_up(self, headers: Mapping[str, str], body: bytes, route: str, caller: Caller = ANONYMOUS) -> Call:
        fields = read_turn(body, route)
        identity, previous = identify(headers, fields, caller), read_scalar(fields.previous_response_id)
        try:
            preamble, namespace = preamble_bytes(fields), namespace_of(headers, fields)
            prompt = preamble + history_bytes(fields)
        except RecursionError:
            preamble, namespace, prompt = b"", 0, body
        fingerprint = Fingerprint(prompt, namespace, len(preamble))
        if identity.name:
            program_id = self.named(identity.name, identity)
        elif previous and (author := self._inference.author_of(str(previous), identity.key_digest)):
            program_id = author
        else:
            program_id = self._inference.program_id(prompt, fingerprint, identity.key_digest)
        if previous and (program := self._programs.get(program_id)) and isinstance(program.prompt, Fingerprint):
            fingerprint = program.prompt.extended(prompt[len(preamble) :], fingerprint)
        parent_id = identity.parent and self.named(identity.parent, identity)
        samples, wishes = _samples(fields), Wishes.of(fields)
        return Call(program_id, parent_id, identity.key_digest, identity.is_final, fingerprint, samples, wishes)

    def named(self, name: str, identity: Identity) -> str:
        """A name belongs to the first API key that uses it. Under any other key it is another program."""
        private = f"{name}~{identity.key_digest}"
        has_private = private in self._programs and not self._is_anothers(private, identity)
        return self.named(private, identity) if has_private or self._is_anothers(name, identity) else name

    def to_release(self, name: str, identity: Identity) -> str:
        """ThunderAgent's harnesses give their SDK a dummy key, and release with none. An open engine allows that."""
        own = self.named(name, identity)
        is_anyones = identity.key_digest == NO_KEY and not self._engine_has_key
        return name if is_anyones and own not in self._programs else own

    def _is_anothers(self, program_id: str, identity: Identity) -> bool:
        program = self._programs.get(program_id)
        return program is not None and program.key_digest not in (None, identity.key_digest)

    def await_continuation(self, program: Program, reply: Reply | None = None) -> None:
        self._inference.await_continuation(program, reply.response_id if reply else "")
