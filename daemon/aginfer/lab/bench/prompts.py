"""Prompt text with a known token count and known shared prefixes, made without a tokenizer."""

import hashlib

from aginfer.lab.bench.workload import Instance, ScaledTurn

# One word for each value of a byte. After a space, each is a single token for SmolLM2's tokenizer.
_VOCABULARY = b"""
    act add after again air all also an and any are as ask at back base be been begin big book both boy build but by
    call came can car care cause city close come could cover cross day did do does door down draw each earth eat end
    even every eye far feet few find first fish food for form found four from get give go good got great group grow
    had hand hard has have he head hear help her here high him his home horse hot house how idea if in is it just
    keep kind know land large last late learn left let life light like line live long look low made make man many
    mark may me mean men might mile more most move much music must my name near need never new next night no north
    now of off often old on once one only open or other our out over own page paper part place plant play point port
    press put rain read real right river room round run said same saw say sea see seem self set she show side small
    so some sound stand start still stop story study such sun take tell than that the their them then there these
    they thing think this those three time to too tree try turn two under until up us use very walk want was water
    way we well went were what when where which while white who why will with word work world would write year you
    your
"""
WORDS = tuple(b" " + word for word in _VOCABULARY.split())


def words(seed: str, tokens: int) -> bytes:
    """For one seed, a longer text extends a shorter one."""
    return b"".join([WORDS[byte] for byte in hashlib.shake_128(seed.encode()).digest(tokens)])


class PromptBuilder:
    """Builds the prompts of one instance, and keeps the text of its blocks."""

    def __init__(self, salt: str, instance: Instance) -> None:
        self._salt = salt
        self._instance = instance
        self._blocks: dict[int, bytes] = {}

    def build(self, turn: ScaledTurn) -> bytes:
        known = self._blocks
        parts = [known.get(block) or self._add(block) for block in turn.block_ids()]
        tail_tokens = turn.prompt_tokens - len(parts) * self._instance.block_tokens
        parts.append(words(f"{self._salt}/{self._instance.id}/{turn.index}", tail_tokens))
        return b"".join(parts)

    def _add(self, block: int) -> bytes:
        text = self._blocks[block] = words(f"{self._salt}/{block}", self._instance.block_tokens)
        return text
