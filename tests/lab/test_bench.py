import asyncio
import contextlib
import json
import math
import socket
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from aginfer.lab.bench import command
from aginfer.lab.bench.client import _read_stream, connect
from aginfer.lab.bench.command import bench
from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.replay import Replay
from aginfer.lab.bench.settings import Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.traces.model import Program, Subagent, Trace, Turn
from aginfer.proxy.reply import KEEP_ALIVE_ID

TOKEN = b'data: {"choices":[{"delta":{"content":""}}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":50,"prompt_tokens_details":{"cached_tokens":25}}}\n\n'
KEEP_ALIVE = b'data: {"id":"%b","choices":[{"index":0,"delta":{},"finish_reason":null}]}\n\n' % KEEP_ALIVE_ID.encode()
DONE = b"data: [DONE]\n\n"
BRIEF = "--warmup-s", "0", "--window-s", "0.5"


class PatientLoop(asyncio.SelectorEventLoop):
    """Its clock stands until each slot's first turn is answered, or held. So no stall can empty a brief window."""

    def __init__(self, is_held):
        self._is_held, self._records, self._slots, self._started_at = is_held, [], math.inf, None
        super().__init__()

    def time(self):
        is_ready = len(self._records) >= self._slots
        if self._started_at is None and is_ready and (self._is_held or None not in (r.done_s for r in self._records)):
            self._started_at = time.monotonic()
        return 0.0 if self._started_at is None else time.monotonic() - self._started_at

    def replay(self, workload, client, salt, records):
        self._records, self._slots = records, len(workload.slots())
        replay = Replay(workload, client, salt, records)
        replay.now_s = self.time
        return replay


class Server:
    """Answers every completion alike, once `hold_until` of them have arrived."""

    def __init__(self, body=TOKEN + TOKEN + USAGE + DONE, status=200, hold_until=1):
        self.body, self.status = body, status
        self.requests = []
        self._hold_until = hold_until
        self._released = asyncio.Event()

    def run(self, scenario):
        async def main():
            app = web.Application()
            app.router.add_get("/v1/models", self._models)
            app.router.add_post("/v1/chat/completions", self._complete)
            async with TestServer(app, host="127.0.0.1") as server:
                return await scenario(f"http://127.0.0.1:{server.port}")

        return asyncio.run(main())

    def bench(self, *args, path=""):
        args = ["--ramp-s", "0", *(() if "--job-s" in args else BRIEF), *map(str, args)]
        with contextlib.ExitStack() as stack:
            if not {"--job-s", "--trace"} & set(args):
                loop = stack.enter_context(contextlib.closing(PatientLoop(is_held=self._hold_until > 1)))
                runner = SimpleNamespace(run=loop.run_until_complete)
                stack.enter_context(mock.patch.multiple(command, uvloop=runner, Replay=loop.replay))
            return self.run(lambda url: asyncio.to_thread(CliRunner().invoke, bench, ["--url", url + path, *args]))

    async def _models(self, _request):
        return web.json_response({"data": [{"id": "mock"}]})

    async def _complete(self, request):
        self.requests.append((request.headers, await request.json()))
        if len(self.requests) >= self._hold_until:
            self._released.set()
        await self._released.wait()
        return web.Response(body=self.body, status=self.status)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (200, TOKEN + DONE.rstrip(), None),
        (400, b'{"object":"error","message":"too long"}', "HTTP 400: too long"),
        (401, b'{"error":{"message":"bad key sk-secret"}}', "HTTP 401: bad key ***"),
        (502, b"Bad\nGateway", "HTTP 502: Bad Gateway"),
        (200, TOKEN + b'data: {"error":{"message":"full"}}\n\n' + DONE, "error in the stream: full"),
        (200, b'data: {"choices":[{"finish_reason":"abort"}]}\n\n' + DONE, "finish reason: abort"),
        (200, TOKEN, "the stream ended without [DONE]"),
        (200, USAGE + DONE, "the stream held no token"),
        (200, KEEP_ALIVE + DONE, "the stream held no token"),
        (200, b"data: 7\n\n", "unreadable event: Expected `object | array`, got `int`"),
    ],
)
def test_turn_ends_with_its_cause(status, body, error):
    record = TurnRecord(program="p", prompt_tokens=1, output_tokens=1, sent_s=0)

    async def scenario(url):
        async with connect(url, None, "sk-secret") as client:
            await client.send(b" word", "p", record, lambda: 5.0)

    Server(body, status).run(scenario)
    assert (record.error, record.done_s) == (error, 5.0)


def test_a_keep_alive_is_no_token():
    record = TurnRecord(program="p", prompt_tokens=1, output_tokens=1, sent_s=0)
    clock_s = [0.0]

    class Stream:
        chunks = iter([(45.0, KEEP_ALIVE), (60.0, KEEP_ALIVE), (70.0, TOKEN), (71.0, TOKEN + USAGE + DONE)])

        async def readany(self):
            clock_s[0], chunk = next(self.chunks)
            return chunk

    asyncio.run(_read_stream(Stream(), record, lambda: clock_s[0]))
    assert (record.first_token_s, record.stall_s, record.cached_tokens) == (70, 1, 25)


def test_parent_resumes_after_its_subagents():
    turn = Turn(64, 4, (range(1),))
    child = Subagent(Program("child", (turn, turn)), after_turn=0, duration_s=0)
    # An open loop replays the program once, from its start, and then ends.
    trace = Trace("test", 64, (Program("parent", (turn, turn), (child, child)),), open_loop=True)
    server = Server()

    async def scenario(url):
        async with connect(url, None, None) as client:
            replay = Replay(Workload(trace, Settings(subagents=True, warmup_s=0)), client, "salt", [])
            await replay.run()
            return replay.records

    first, *children, last = server.run(scenario)
    assert [first.trace_program, last.trace_program] == ["parent", "parent"]
    assert len(children) == 4
    assert all(first.done_s <= record.sent_s and record.done_s <= last.sent_s for record in children)
    assert {headers["x-aginfer-program"] for headers, _ in server.requests[1:-1]} == {"salt-r0-sub0", "salt-r0-sub1"}


def test_synthetic_run_writes_a_result_without_secrets_or_paths(tmp_path):
    server = Server()
    out, turns_out = tmp_path / "out.json", tmp_path / "turns.jsonl"
    run = server.bench("--out", out, "--turns-out", turns_out, "--api-key", "sk-secret", "--label", "[/arm] :smile:")
    assert run.exit_code == 0, run.output
    for text in "[/arm] :smile:", "synthetic", "Turns a minute", "Largest quarter":
        assert text in run.stdout

    result = json.loads(out.read_text())
    assert (result["format"], result["version"], result["workload"]["source"]) == ("aginfer-bench", 1, "synthetic")
    assert result["summary"]["hit_rate"] == 0.5
    assert "--out out.json" in result["command"]
    assert "sk-secret" not in out.read_text()
    assert str(tmp_path) not in out.read_text()
    assert json.loads(turns_out.read_text().splitlines()[0])["program"] == "s0-p0"

    headers, body = server.requests[-1]
    assert headers["authorization"] == "Bearer sk-secret"
    assert headers["x-aginfer-program"].startswith(result["salt"])
    assert (body["model"], body["temperature"], body["ignore_eos"], body["stream"]) == ("mock", 0, True, True)
    assert body["stream_options"] == {"include_usage": True}


def test_a_job_sends_the_same_turns_to_every_server_and_ends_by_itself(tmp_path):
    flags = "--job-s", 0.3, "--time-divisor", 50, "--probe-s", 0, "--salt", "same", "--out", tmp_path / "out.json"
    prompts = []
    for server in Server(), Server(hold_until=4):
        run = server.bench(*flags)
        assert run.exit_code == 0 and "Job done" in run.stdout
        prompts.append(sorted(body["messages"][0]["content"] for _, body in server.requests))
    assert prompts[0] == prompts[1]
    summary = json.loads((tmp_path / "out.json").read_text())["summary"]
    assert summary["turns"] == len(prompts[0]) > 4
    assert 0 < summary["job_mean_done_s"] <= summary["job_done_s"] == summary["window_s"]


def test_a_job_whose_turns_fail_has_no_time():
    run = Server(b"busy", 503).bench("--job-s", 0.001, "--probe-s", 0, "--json")
    assert (run.exit_code, json.loads(run.stdout)["summary"]["job_done_s"]) == (1, None)
    assert "The job was not done" in run.stderr


def test_idle_costs_are_reused_without_probes(tmp_path):
    out = tmp_path / "first.json"
    Server().bench("--out", out, "--window-s", 0.01)
    server = Server()
    run = server.bench("--idle-costs", out, "--json", path="/v1/")
    assert json.loads(run.stdout)["idle_costs"] == json.loads(out.read_text())["idle_costs"]
    assert {"x-aginfer-program" in headers for headers, _ in server.requests} == {True}


def test_mooncake_requests_are_anonymous_and_end_the_run(tmp_path):
    trace = tmp_path / "chat.jsonl"
    rows = ({"timestamp": n, "input_length": 1024, "output_length": 40, "hash_ids": [0, n]} for n in (1, 2))
    trace.write_text("\n".join(map(json.dumps, rows)))
    server = Server()
    run = server.bench("--trace", trace, "--probe-s", 0, "--window-s", 9999, "--json")
    result = json.loads(run.stdout)
    assert result["workload"] == {"source": "chat.jsonl", "loop": "open", "programs": 2}
    assert result["summary"]["turns"] == 2
    assert str(tmp_path) not in run.stdout
    assert [("x-aginfer-program" in headers, body["max_tokens"]) for headers, body in server.requests] == [
        (False, 10)
    ] * 2
    one, two = (body["messages"][0]["content"].split() for _, body in server.requests)
    assert len(one) == 256
    assert one[:128] == two[:128]
    assert one[128:] != two[128:]


def test_no_connection_limit_queues_requests_in_the_client():
    server = Server(hold_until=110)
    records = [TurnRecord(program="p", prompt_tokens=1, output_tokens=1, sent_s=0) for _ in range(110)]

    async def scenario(url):
        async with connect(url, None, None) as client:
            await asyncio.gather(*(client.send(b" word", "p", record, lambda: 1.0) for record in records))

    server.run(scenario)
    assert {(record.done_s, record.error) for record in records} == {(1.0, None)}


def test_requests_never_served_are_still_waiting():
    run = Server(hold_until=99).bench("--probe-s", 0, "--json")
    summary = json.loads(run.stdout)["summary"]
    assert (run.exit_code, summary["turns"], summary["still_waiting"]) == (0, 0, 4)


def test_failed_requests_back_off_and_fail_the_run_after_the_result(tmp_path):
    run = Server(b"[/busy]", 503).bench("--probe-s", 0, "--out", tmp_path / "out.json")
    assert run.exit_code == 1
    assert "4 failed: HTTP 503: [/busy]" in run.stdout
    assert json.loads((tmp_path / "out.json").read_text())["summary"]["failures"] == {"HTTP 503: [/busy]": 4}


def test_refused_probe_stops_before_the_run():
    server = Server(b"no such model", 404)
    run = server.bench()
    assert (run.exit_code, len(server.requests)) == (1, 1)
    assert "failed before the run: HTTP 404: no such model" in run.stderr


def test_unreachable_server_gives_one_line_and_touches_no_output(tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.jsonl"
    old.write_text("kept")
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        run = CliRunner().invoke(bench, ["--url", url, "--model", "m", "--out", str(old), "--turns-out", str(new)])
    [line] = run.output.splitlines()
    assert (run.exit_code, old.read_text(), new.exists()) == (1, "kept", False)
    assert line.startswith(f"Error: Cannot reach {url}")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "missing/out.json"], "Cannot write"),
        (["--trace", "bad.json"], "bad.json, line 1"),
        (["--out", "same", "--turns-out", "same"], "already used"),
        (["--idle-costs", "bad.json"], "not a result with idle costs"),
        (["--trace", "bad.json", "--synthetic-turns", "3"], "do not apply"),
        (["--window-s", "nan"], "not a finite number"),
        (["--job-s", "5", "--window-s", "5"], "do not apply"),
        (["--job-s", "5", "--warmup-s", "0"], "do not apply"),
        (["--job-s", "5", "--group", "1,until=3"], "does not apply"),
        (["--job-s", "5", "--interval-s", "6"], "must fit in --job-s"),
        (["--job-s", "0"], "not in the range"),
        (["--salt", "a b"], "letters, digits"),
        (["--url", "no-scheme"], "is not a URL"),
    ],
)
def test_bad_option_is_refused_before_any_request(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.json").write_text("{}")
    server = Server()
    run = server.bench(*args)
    assert run.exit_code != 0
    assert message in run.stderr
    assert server.requests == []


def test_a_group_sends_its_own_class_and_key(monkeypatch):
    monkeypatch.setenv("AGINFER_BENCH_API_KEY_alice", "sk-alice")
    server = Server()
    run = server.bench("--programs", 1, "--group", "1,class=interactive,key=alice", "--probe-s", 0, "--json")
    sent = {(headers.get("x-aginfer-class"), headers.get("authorization")) for headers, _ in server.requests}
    assert sent == {(None, None), ("interactive", "Bearer sk-alice")}
    assert len(json.loads(run.stdout)["summary"]["groups"]) == 2 and "sk-alice" not in run.output


@pytest.mark.parametrize("group", ["0", "x", "2,colour=red", "2,class=a b", "2,from=nan", "2,from=5,until=5"])
def test_a_bad_group_gets_one_message(group):
    run = Server().bench("--group", group)
    assert run.exit_code == 2 and "--group" in run.stderr
