"""`headrace bench`."""

import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace

from headrace.bench.measure import measure
from headrace.bench.report import TABLE_HEADER, BenchReport, BenchResult, sweep_line, table_row
from headrace.bench.senders import BenchError, Senders
from headrace.bench.sweep import sweep
from headrace.bench.workloads import BenchSampling, Workload
from headrace.cli.bench_flags import choose_workloads, parse_flags
from headrace.cli.outputs import check_outputs
from headrace.cli.parser import CommandError, Parser
from headrace.cli.prompt_file import read_prompts, tokenize_prompts
from headrace.cli.target import connect
from headrace.v1 import inference_pb2 as pb
from headrace.wire.arithmetic import ceil_div

_LANES_PER_PROCESS = 8


def bench(parser: Parser, argv: Sequence[str]) -> int:
    args = parse_flags(parser, argv)
    workloads = choose_workloads(args)
    check_outputs(args.json, args.plot)
    sampling = BenchSampling(
        **{name: getattr(args, name) for name in BenchSampling.__struct_fields__}
    )
    lines = read_prompts(args.prompts) if args.prompts else {}
    with connect(args) as (client, connection):
        info = client.model_info(timeout_s=30)
        prompts = tokenize_prompts(
            lines, client, info.max_sequence_len - workloads[0].output_tokens
        )
    if prompts:
        mean = round(sum(map(len, prompts)) / len(prompts))
        requests = args.requests or max(len(prompts), args.streams or 1)
        workloads = [replace(each, prompt_tokens=mean, requests=requests) for each in workloads]
    for workload in workloads:
        _check_fit(workload, info)
    server = MessageToDict(
        info, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    report = BenchReport(started_at=datetime.now(UTC), server=server, sampling=sampling)

    print(f"{info.model}, {info.dtype} on {info.device}\n{TABLE_HEADER}", flush=True)
    most = max(_count_processes(each, args) for each in workloads)
    # A retry would hide a refusal, and count its wait as the server's latency.
    with Senders(dataclasses.replace(connection, retries=0), most) as senders:

        def run(workload: Workload) -> BenchResult:
            try:
                result = measure(
                    senders,
                    workload,
                    sampling=sampling,
                    vocab_size=info.vocab_size,
                    prompts=prompts,
                    repeats=args.repeats or _count_repeats(workload, args),
                    processes=_count_processes(workload, args),
                    on_round=functools.partial(_show_progress, f"{workload.name}:"),
                    warm_up=not (report.results and workload.rate_per_s),
                )
            except BenchError as error:
                raise CommandError(str(error)) from None
            finally:
                _show_progress()
            print(table_row(result), flush=True)
            report.results.append(result)
            _save(report, args)  # after each workload, so that an interrupted run keeps its work
            return result

        if args.sweep:  # in which a failed request only marks a rate as too high
            (first,) = workloads
            report.sweep = sweep(
                lambda rate: run(first.at_rate(rate)), first.rate_per_s or 0, args.sweep
            )
            _save(report, args)
            print(sweep_line(report.sweep))
            return 0
        for workload in workloads:
            run(workload)
    if failed := sum(sum(result.failures.values()) for result in report.results):
        raise CommandError(f"{failed} requests failed; the figures count only those that did not")
    return 0


def _save(report: BenchReport, args: argparse.Namespace) -> None:
    if args.json:
        args.json.write_bytes(report.to_json())
    if args.plot:
        from headrace.bench import plot

        plot.draw(report, args.plot)


def _check_fit(workload: Workload, info: pb.GetModelInfoResponse) -> None:
    if (needed := workload.longest_sequence) > info.max_sequence_len:
        raise CommandError(
            f"workload {workload.name} needs sequences of {needed} tokens, "
            f"and the server allows {info.max_sequence_len}"
        )


def _count_repeats(workload: Workload, args: argparse.Namespace) -> int:
    if args.sweep or workload.output_spread:  # a round of those is long
        return 1
    return 5 if workload.lanes <= 16 else 3


def _count_processes(workload: Workload, args: argparse.Namespace) -> int:
    # Half of the cores are left for a server on the same machine.
    most = max(1, (os.cpu_count() or 1) // 2)
    if args.sweep:  # its rates are not known beforehand
        return int(args.processes or most)
    needed = ceil_div(workload.lanes, _LANES_PER_PROCESS)
    return min(workload.lanes, args.processes or min(most, needed))


def _show_progress(*words: str) -> None:
    if sys.stderr.isatty():
        print("\r\033[K" + " ".join(words), end="", file=sys.stderr, flush=True)
