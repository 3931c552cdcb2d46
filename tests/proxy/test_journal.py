import asyncio
import contextlib
import math

import pytest
from starlette.requests import ClientDisconnect, Request

from aginfer.protocol import Support
from aginfer.proxy import journal as journal_module
from aginfer.proxy.callers import Caller
from aginfer.proxy.errors import HandedBack
from aginfer.proxy.journal import Journal, TierTokens
from aginfer.proxy.reply import Reply
from aginfer.scheduler.programs import TrafficClass
from aginfer.status import usage as usage_module
from aginfer.status.spans import Spans, exporter_names
from aginfer.status.usage import Usage
from policy_world import World


class Desk(World):
    def __init__(self):
        super().__init__()
        self.records, self.usage = [], Usage()
        self.journal = Journal(self.loop, [lambda record, _: self.records.append(record), self.usage.add])

    def open(self):
        return self.journal.open(Request({"type": "http", "path": "/generate", "headers": []}))

    def record(self, reply, name="a", caller=None, **noted):
        with self.open() as entry:
            entry.caller, entry.program_id, entry.class_name = caller or Caller(), name, "default"
            entry.turn = self.run(name, 1000)
            self.loop.finish(entry.turn, reply)
            for field, value in noted.items():
                setattr(entry.turn, field, value)
            entry.finish(reply, None, 200)
        return self.records[-1]


@pytest.mark.parametrize(
    ("error", "outcome", "status"),
    [
        (ClientDisconnect(), "cancelled", None),
        (asyncio.CancelledError(), "refused", 503),
        (HandedBack(503, "elsewhere"), "moved", 503),
        (ValueError("a prompt's text"), "refused", 500),
    ],
)
def test_a_handler_that_ends_early_leaves_one_record(error, outcome, status):
    desk = Desk()
    with contextlib.suppress(type(error)), desk.open():
        raise error
    (record,) = desk.records
    assert (record.outcome, record.status) == (outcome, status) and "prompt" not in str(record.cause)


@pytest.mark.parametrize(
    ("told", "seen", "tokens"),
    [
        ((100, 800), (0, math.inf), (100, 700, 0)),
        ((100, 500), (None, math.inf), (100, 400, 300)),
        ((100, 800), (100, 300), (100, 200, 500)),
        (None, (math.inf, math.inf), (800, 0, 0)),
        (None, (100, 300), (100, 200, 500)),
        (None, (100, 900), (100, 700, 0)),
        (None, (None, math.inf), None),
    ],
)
def test_cached_tokens_are_divided_by_the_reply_or_else_by_what_the_gate_saw(told, seen, tokens):
    reply = Reply(prompt_tokens=1000, cached_tokens=800, tier_starts=told)
    record = Desk().record(reply, dram_from=seen[0], disk_from=seen[1])
    assert record.tier_tokens == (tokens and TierTokens(*tokens))
    assert record.tiers_estimated == bool(tokens and not told)


def test_a_rebuild_is_what_was_computed_before_and_an_engine_that_reports_no_hit_leaves_it_unknown():
    desk, miss = Desk(), Reply(prompt_tokens=1000, cached_tokens=0)
    assert (desk.record(miss).recomputed_tokens, desk.records[-1].rebuild_s) == (0, 0)
    assert desk.record(miss).recomputed_tokens == 1000
    assert desk.records[-1].rebuild_s == pytest.approx(desk.policy.costs.prefill_s(0, 1000), abs=1e-4)
    desk.loop.support = Support("gated")
    record = desk.record(miss)
    assert (record.cached_tokens, record.recomputed_tokens, record.rebuild_s, record.tier_tokens) == (None,) * 4


def test_only_the_latest_turns_are_kept_and_a_name_finds_each_tenants_program(monkeypatch):
    monkeypatch.setattr(journal_module, "KEPT_TURNS", 4)
    desk = Desk()
    for name in ("a", "a~0123456789ab", "ab", "a", "b"):
        desk.record(Reply(), name)
    assert desk.journal.find(None, None, 9, None) == desk.records[:0:-1]
    assert [each.program for each in desk.journal.find(None, "a", 9, None)] == ["a", "a~0123456789ab"]
    assert desk.journal.find(desk.records[0].id, None, 9, None) == desk.journal.find(None, "a", 9, "batch") == []


def test_made_up_keys_share_a_row_past_the_limit_and_listed_ones_never_do(monkeypatch):
    monkeypatch.setattr(usage_module, "MOST_KEYS", 2)
    desk = Desk()
    for caller in (*map(Caller, "abcda"), Caller("listed", TrafficClass())):
        desk.record(Reply(output_tokens=1), caller=caller)
    report = desk.usage.report(desk.tracker, ["default"], None)
    assert {row["key"]: row["output_tokens"] for row in report["keys"]} == {"a": 2, "b": 1, "other": 2, "listed": 1}
    assert (report["classes"][0]["output_tokens"], report["classes"][0]["prompt_tokens"]) == (6, None)


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"SERVICE_NAME": "x"}, []),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, ["otlp_proto_http"]),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, ["otlp_proto_grpc"]),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "TRACES_EXPORTER": "none"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "TRUE"}, []),
        ({"TRACES_EXPORTER": "console, otlp"}, ["console", "otlp_proto_http"]),
    ],
)
def test_which_exporters_the_variables_ask_for(variables, names, monkeypatch):
    monkeypatch.setattr("os.environ", {f"OTEL_{name}": value for name, value in variables.items()})
    assert exporter_names() == names


def test_an_exporter_that_is_not_installed_is_logged_and_stops_nothing(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "absent")
    desk = Desk()
    with Spans() as spans:
        spans.add(record := desk.record(Reply()), desk.open())
    assert record.trace_id is None and "traces_not_exported" in capsys.readouterr().out
