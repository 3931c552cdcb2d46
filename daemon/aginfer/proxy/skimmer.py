"""Reduces a JSON reply that is too large to hold, as logprobs make one, to the members that say how its turn ended."""

import re

_LONGEST_MEMBER_BYTES = 4096
_OBJECT = rb"\{(?:[^{}]|\{[^{}]*+\})*+\}"
# Quotes within a JSON string are escaped, so generated text cannot match.
_MEMBER = re.compile(
    rb'"(?:(?P<result>meta_info": ?\{)'
    rb'|(?P<meta>(?:prompt|completion|cached)_tokens": ?\d++|finish_reason": ?' + _OBJECT + rb")"
    rb'|index": ?(?P<index>\d++)'
    rb'|(?P<usage>usage": ?' + _OBJECT + rb")"
    rb'|(?P<stop>(?:finish|stop)_reason": ?"\w++")'
    rb'|(?P<status>status": ?"(?:completed|incomplete|failed|cancelled)")'
    rb'|(?P<id>id": ?"resp_[\w-]++")'
    rb'|(?:function": ?\{|type": ?"(?:tool_use|function_call)",)[^{}]{0,256}?"name": ?(?P<tool>"[\w.-]++"))'
)


class Skimmer:
    def __init__(self) -> None:
        self._unread = b""
        self._found: dict[str, bytes] = {}
        self._results: list[list[bytes]] = []
        """The members of each `meta_info`."""

    def feed(self, chunk: bytes) -> None:
        self._unread += chunk
        # A member that starts near the end may not have come whole.
        if len(self._unread) > 2 * _LONGEST_MEMBER_BYTES:
            self._read_to(len(self._unread) - _LONGEST_MEMBER_BYTES)

    def _read_to(self, end: int) -> None:
        for member in _MEMBER.finditer(self._unread):
            if member.start() >= end:
                break
            kind, end = member.lastgroup or "", max(end, member.end())
            if kind == "result":
                self._results.append([])
            elif kind == "meta":
                for result in self._results[-1:]:
                    result.append(member[0])
            elif kind == "tool":
                self._found.setdefault(kind, b'"function":{"name":%b}' % member[kind])
            else:
                self._found[kind] = member[0]
        self._unread = self._unread[end:]

    def summary(self) -> bytes:
        """A small document that reads as the whole would. Only an event of a stream, with one result, has an index."""
        self._read_to(len(self._unread))
        index = self._found.pop("index", b'"index":0')
        place = index + b"," if len(self._results) == 1 else b""
        results = [b'{%b"meta_info":{%b}}' % (place, b",".join(members)) for members in self._results]
        return b"[%b]" % b",".join([*results, b"{%b}" % b",".join([b'"output":[]', *self._found.values()])])
