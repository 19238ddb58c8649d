"""`headrace bench`."""

import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace

from headrace.bench.measure import measure
from headrace.bench.report import TABLE_HEADER, BenchReport, table_row
from headrace.bench.senders import BenchError, Senders
from headrace.bench.workloads import WORKLOADS, BenchSampling, Workload
from headrace.cli.outputs import check_outputs
from headrace.cli.parser import CommandError, Parser, UsageError, positive
from headrace.cli.prompt_file import read_prompts, tokenize_prompts
from headrace.cli.target import add_target_flags, connect
from headrace.v1 import inference_pb2 as pb
from headrace.wire.arithmetic import ceil_div

_LANES_PER_PROCESS = 8
_RANDOM_PROMPT_FLAGS = ("prompt_tokens", "shared_prefix", "turns")
_SHAPE_FLAGS = (*_RANDOM_PROMPT_FLAGS, "prompts", "output_tokens", "streams", "rate", "requests")


def bench(parser: Parser, argv: Sequence[str]) -> int:
    args = _parse(parser, argv)
    workloads = _choose_workloads(args)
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
        workloads = [replace(workloads[0], prompt_tokens=mean, requests=requests)]
    for workload in workloads:
        _check_fit(workload, info)
    server = MessageToDict(
        info, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    report = BenchReport(started_at=datetime.now(UTC), server=server, sampling=sampling)

    print(f"{info.model}, {info.dtype} on {info.device}\n{TABLE_HEADER}", flush=True)
    processes = [_count_processes(workload, args.processes) for workload in workloads]
    # A retry would hide a refusal, and count its wait as the server's latency.
    with Senders(dataclasses.replace(connection, retries=0), max(processes)) as senders:
        for workload, count in zip(workloads, processes, strict=True):
            try:
                result = measure(
                    senders,
                    workload,
                    sampling=sampling,
                    vocab_size=info.vocab_size,
                    prompts=prompts,
                    repeats=args.repeats or (5 if workload.lanes <= 16 else 3),
                    processes=count,
                    on_round=functools.partial(_show_progress, f"{workload.name}:"),
                )
            except BenchError as error:
                raise CommandError(str(error)) from None
            finally:
                _show_progress()
            print(table_row(result), flush=True)
            report.results.append(result)
            _save(report, args)  # after each workload, so that an interrupted run keeps its work
    if failed := sum(sum(result.failures.values()) for result in report.results):
        raise CommandError(f"{failed} requests failed; the figures count only those that did not")
    return 0


def _parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    count = positive(int)
    names = "; ".join(f"{name} {workload.about}" for name, workload in WORKLOADS.items())
    add = parser.add_argument
    add("--workload", metavar="LETTERS", help=f"any of: {names} (default: A)")
    add("--repeats", metavar="N", type=count, help="rounds (default: 5, or 3 above 16 streams)")
    add("--processes", metavar="N", type=count, help="that send load (default: 1 for 8 streams)")
    add("--json", metavar="FILE", type=Path, help="write the report here")
    add("--plot", metavar="FILE", type=Path, help="draw it here, as .png, .svg or .pdf")
    add = parser.add_argument_group("a shape of your own, in place of --workload").add_argument
    add("--prompt-tokens", metavar="N", type=count, help="default: 512")
    add("--output-tokens", metavar="N", type=count, help="default: 128")
    add("--shared-prefix", metavar="N", type=count, help="prompt tokens that a round shares")
    add("--turns", metavar="N", type=count, help="in a conversation, each with its whole history")
    add("--prompts", metavar="FILE", type=Path, help='JSON lines, with "prompt" or "messages"')
    add("--streams", metavar="N", type=count, help="requests open at once (default: 1)")
    add("--rate", metavar="X", type=positive(float), help="or Poisson arrivals, so many a second")
    add("--requests", metavar="N", type=count, help="in a round (default: --streams, or 10 s)")
    add = parser.add_argument_group("sampling (default: greedy)").add_argument
    add("--temperature", metavar="X", type=float, default=0.0)
    add("--top-k", metavar="N", type=int, default=0)
    add("--top-p", metavar="X", type=float, default=1.0)
    add("--json-schema", metavar="JSON", help="a JSON Schema that constrains every answer")
    add_target_flags(parser)
    args = parser.parse_args(argv)
    if not 0 <= args.top_k < 1 << 31:
        raise UsageError(f"--top-k must be from 0 to {(1 << 31) - 1}")
    if args.temperature == 0 and (args.top_k or args.top_p != 1):
        raise UsageError("--top-k and --top-p do nothing without a --temperature above 0")
    return args


def _choose_workloads(args: argparse.Namespace) -> list[Workload]:
    if any(getattr(args, flag) is not None for flag in _SHAPE_FLAGS):
        if args.workload is not None:
            raise UsageError("give --workload or a shape of your own, not both")
        return [_custom_workload(args)]
    letters = "A" if args.workload is None else args.workload.upper().replace(",", "")
    if not letters or not set(letters) <= WORKLOADS.keys():
        raise UsageError(f"--workload takes letters of {''.join(WORKLOADS)}, not {args.workload!r}")
    return [WORKLOADS[letter] for letter in letters]


def _custom_workload(args: argparse.Namespace) -> Workload:
    if args.rate and args.streams:
        raise UsageError("give --streams or --rate, not both")
    if args.prompts and any(getattr(args, flag) for flag in _RANDOM_PROMPT_FLAGS):
        raise UsageError("--prompts goes with none of --prompt-tokens, --shared-prefix and --turns")
    streams = None if args.rate else args.streams or 1
    workload = Workload(
        name="custom",
        prompt_tokens=args.prompt_tokens or 512,
        output_tokens=args.output_tokens or 128,
        shared_prefix_tokens=args.shared_prefix or 0,
        requests=args.requests or streams or max(1, round(args.rate * 10)),
        turns=args.turns or 1,
        prompt_file=args.prompts and args.prompts.name,
        streams=streams,
        rate_per_s=args.rate,
    )
    if workload.shared_prefix_tokens > workload.prompt_tokens:
        raise UsageError(f"--shared-prefix exceeds the prompt's {workload.prompt_tokens} tokens")
    if workload.requests < workload.lanes:
        raise UsageError(f"--requests must be at least --streams, which is {streams}")
    return workload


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


def _count_processes(workload: Workload, asked: int | None) -> int:
    # Half of the cores are left for a server on the same machine.
    most = max(1, (os.cpu_count() or 1) // 2)
    return min(workload.lanes, asked or min(most, ceil_div(workload.lanes, _LANES_PER_PROCESS)))


def _show_progress(*words: str) -> None:
    if sys.stderr.isatty():
        print("\r\033[K" + " ".join(words), end="", file=sys.stderr, flush=True)
