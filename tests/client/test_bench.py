"""The benchmark's arithmetic, and the load that it really sends."""

import itertools
import json
import random
import statistics

import pytest
from grpc import StatusCode

from headrace.bench.measure import summarize
from headrace.bench.report import table_row
from headrace.bench.senders import Trace
from headrace.bench.sweep import Target, sweep
from headrace.bench.workloads import WORKLOADS, BenchSampling, Workload, draw_round
from headrace.cli import main
from headrace.v1 import inference_pb2 as pb
from tests.client.scripted_server import answer, fail

TWO_STREAMS = Workload(name="x", prompt_tokens=10, output_tokens=3, requests=2, streams=2)


def trace(sent_at, *responses_at, **fields):
    return Trace(sent_at, responses_at[-1], list(responses_at), 10, 3, **fields)


def test_figures_follow_the_method():
    rounds = [
        [trace(0, 1, 2, 3), trace(1, 2, 3, 4, cached_tokens=6)],
        [trace(10, 11, 12, 13), trace(10, 11, 13, 15)],
        [trace(20, 21, 22, 23), trace(20, 21, 22, 30)],
    ]
    prefills = [[trace(0, 1), trace(0, end)] for end in (1, 2, 9)]
    result = summarize(TWO_STREAMS, rounds, prefills, processes=1)
    assert result.round_s == [4, 5, 10]
    assert result.tokens_per_s == 6 / 5
    assert result.spread == 6 / 5
    assert (result.prefill_ms, result.step_ms) == (2000, 1500)
    assert (result.first_token_ms.p50, result.first_token_ms.p99) == (1000, 1000)
    assert result.between_tokens_ms.p50 == 1000
    assert result.between_tokens_ms.p99 == pytest.approx(7340)  # between the gaps of 2 and 8 s
    assert result.between_tokens_ms.longest == 8000
    assert (result.per_token_ms.longest, result.whole_ms.longest) == (4500, 10000)
    assert result.cached_share == 0.1
    assert (result.tokens_per_response, result.failures) == (1, {})


def test_a_failed_request_earns_nothing():
    rounds = [[trace(0, 1, 2), trace(0, 0.1, 4, status="UNAVAILABLE")]]
    result = summarize(TWO_STREAMS, rounds, [], processes=1)
    assert result.tokens_per_s == 3 / 4
    assert result.first_token_ms.p50 == 1000
    assert (result.tokens_per_response, result.failures) == (1.5, {"UNAVAILABLE": 1})


def test_one_round_shows_no_spread():
    one = [trace(0, 1, 2, 3)]
    rows = [table_row(summarize(TWO_STREAMS, [one] * n, [], processes=1)) for n in (1, 2)]
    assert ["0.0%" in row for row in rows] == [False, True]


def test_a_round_shares_its_own_prefix_and_nothing_else():
    def prompts():
        lanes = draw_round(WORKLOADS["G"], BenchSampling(), 50_000, rng)
        return [tuple(pb.GenerateRequest.FromString(r).token_ids.ids) for _, ((r,),) in lanes]

    rng = random.Random(0)
    first, second = prompts(), prompts()
    assert [len(prompt) for prompt in first] == [4224] * 64
    assert len({prompt[:4096] for prompt in first}) == 1
    assert len({prompt[4096:4112] for prompt in first}) == 64
    assert first[0][:16] != second[0][:16]


def test_arrivals_are_poisson():
    workload = Workload(name="x", prompt_tokens=1, output_tokens=1, requests=4000, rate_per_s=50)
    times = [lane.delay_s for lane in draw_round(workload, BenchSampling(), 10, random.Random(0))]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50, rel=0.1)


def test_the_load_that_arrives(server, tmp_path):
    file = tmp_path / "report.json"
    flags = "--streams 4 --prompt-tokens 20 --output-tokens 5 --repeats 2 --processes 2"
    sampling = "--temperature 0.5 --top-k 20 --top-p 0.75 --logprobs 0 --model a --model b"
    assert main(f"bench --target {server.target} {flags} {sampling} --json {file}".split()) == 0
    requests = [call.request for call in server.calls]
    # A warm-up and two rounds, then two that stop after the first token.
    assert [request.stopping.max_tokens for request in requests] == [5] * 12 + [1] * 8
    assert len({tuple(request.token_ids.ids) for request in requests}) == 20
    assert all(request.stopping.ignore_eos for request in requests)
    assert {(r.sampling.temperature, r.sampling.top_k, r.sampling.top_p) for r in requests} == {
        (0.5, 20, 0.75)
    }
    assert all(request.HasField("logprobs") for request in requests)
    assert sorted(request.model for request in requests) == ["a"] * 10 + ["b"] * 10
    assert len({call.peer for call in server.calls}) == 2
    assert json.loads(file.read_text())["sampling"] == {
        "json_schema": None,
        "logprobs": 0,
        "models": ["a", "b"],
        "temperature": 0.5,
        "top_k": 20,
        "top_p": 0.75,
    }


def test_each_turn_carries_its_whole_conversation(server):
    flags = "--turns 3 --prompt-tokens 4 --output-tokens 2 --repeats 1"
    server.script = [lambda *_: iter([pb.GenerateResponse(token_ids=[8, 9])])] * 6
    assert main(f"bench --target {server.target} {flags}".split()) == 0
    first, second, third, again = (list(call.request.token_ids.ids) for call in server.calls[:4])
    assert [len(each) for each in (first, second, third, again)] == [4, 10, 16, 4]
    assert (second[:6], third[:12]) == ([*first, 8, 9], [*second, 8, 9])


def test_refusals_are_counted_and_not_retried(server, capsys):
    server.script = [fail(StatusCode.RESOURCE_EXHAUSTED, pushback_ms=0), *[answer] * 2] * 2
    flags = "--requests 3 --output-tokens 2 --repeats 1"
    assert main(f"bench --target {server.target} {flags}".split()) == 1
    assert "failed: 1 RESOURCE_EXHAUSTED" in capsys.readouterr().out
    assert len(server.calls) == 6


def test_a_short_answer_spoils_the_run(server, capsys):
    server.script = [lambda *_: iter([pb.GenerateResponse(token_ids=[1])])]
    assert main(["bench", "--target", server.target]) == 1
    assert capsys.readouterr().err == "headrace: A asked for 128 tokens and got 1\n"


def test_a_schema_constrains_every_request_and_lets_it_end():
    sampling = BenchSampling(json_schema="{}")
    lanes = draw_round(TWO_STREAMS, sampling, 100, random.Random(0))
    requests = [pb.GenerateRequest.FromString(r) for _, ((r,),) in lanes]
    assert [(r.constraint.json_schema, r.stopping.ignore_eos) for r in requests] == [
        ("{}", False)
    ] * 2


def test_chat_traffic_is_the_same_at_any_rate_but_for_its_tokens():
    def traffic(rate):
        lanes = draw_round(WORKLOADS["P"].at_rate(rate), BenchSampling(), 100, random.Random(rate))
        requests = [pb.GenerateRequest.FromString(r) for _, ((r,),) in lanes]
        lengths = [(len(r.token_ids.ids), r.stopping.max_tokens) for r in requests]
        return lengths, [lane.delay_s * rate for lane in lanes], requests[0].token_ids

    (slow, slow_times, slow_ids), (fast, fast_times, fast_ids) = traffic(8), traffic(32)
    assert (len(slow), len(fast)) == (120, 480)
    assert slow == fast[:120] and slow_times == pytest.approx(fast_times[:120])
    assert slow_ids != fast_ids
    prompts, outputs = zip(*fast, strict=True)
    assert statistics.median(prompts) == pytest.approx(700, rel=0.15) and max(prompts) == 8192
    assert statistics.median(outputs) == pytest.approx(200, rel=0.15) and max(outputs) == 1024


@pytest.mark.parametrize("capacity", [0.1, 3, 16, 21.5, 700, 5000])
@pytest.mark.parametrize("fault", ["first token", "per token", "gap", "refusal"])
def test_a_sweep_brackets_the_highest_rate(capacity, fault):
    late = {
        "first token": trace(0, 6, 7, 8),
        "per token": trace(0, 1, 4, 7),
        "gap": trace(0, 1, 1, 5),
        "refusal": trace(0, 1, status="RESOURCE_EXHAUSTED"),
    }

    def measure_at(rate):
        traces = [late[fault] if rate > capacity else trace(0, 1, 2, 3)] * 99 + [trace(0, 1, 2, 3)]
        return summarize(TWO_STREAMS, [traces], [], processes=1)

    found = sweep(measure_at, 16, Target(5000, 2500, 3500))
    passed, failed = found.passed_rate_per_s, found.failed_rate_per_s
    if capacity in (0.1, 5000):
        assert (passed, failed) == ((None, 0.25) if capacity < 1 else (1024, None))
    else:
        assert passed <= capacity < failed <= passed * 1.05


def test_a_sweep_reports_and_plots_each_rate(server, tmp_path, capsys):
    server.script = [answer] * 7 + [fail(StatusCode.RESOURCE_EXHAUSTED), answer] * 99
    flags = "--requests 2 --rate 1000 --output-tokens 2 --processes 1 --sweep 9000,9000,9000"
    files = f"--json {tmp_path}/r.json --plot {tmp_path}/r.svg"
    assert main(f"bench --target {server.target} {flags} {files}".split()) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert [each["workload"]["rate_per_s"] for each in report["results"][:2]] == [1000, 2000]
    assert report["sweep"]["passed_rate_per_s"] == 1000
    assert "The target is met at 1000 requests/s; it is missed at 1044." in capsys.readouterr().out
    plot = (tmp_path / "r.svg").read_text()
    assert "requests/s" in plot and "<!-- 1000 -->" in plot and "10^" not in plot


@pytest.mark.parametrize(("flag", "text"), [("--rate", "8,"), ("--sweep", "500ms,15,40")])
def test_what_is_not_a_list_of_numbers_is_named(flag, text, capsys):
    assert main(["bench", "--workload", "P", flag, text]) == 2
    assert f"{flag}: {text!r} is not numbers with commas" in capsys.readouterr().err
