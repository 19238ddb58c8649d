"""The flags of `headrace bench`, and the workloads that they describe."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from headrace.bench.sweep import Target
from headrace.bench.workloads import OPEN_LOOP_S, WORKLOADS, Workload
from headrace.cli.parser import Parser, UsageError, positive
from headrace.cli.target import add_target_flags

_RANDOM_PROMPT_FLAGS = ("prompt_tokens", "shared_prefix", "turns")
_SHAPE_FLAGS = (*_RANDOM_PROMPT_FLAGS, "prompts", "output_tokens", "streams", "requests")


def parse_flags(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    count = positive(int)
    names = "; ".join(f"{name} {workload.about}" for name, workload in WORKLOADS.items())
    add = parser.add_argument
    add("--workload", metavar="LETTERS", help=f"any of: {names} (default: A)")
    add(
        "--repeats",
        metavar="N",
        type=count,
        help="rounds (default: 5; 3 above 16 streams; 1 for P and in a sweep)",
    )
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
    add("--requests", metavar="N", type=count, help="in a round (default: --streams, or 10 s)")
    add = parser.add_argument_group("Poisson arrivals, for P or a shape of your own").add_argument
    add("--rate", metavar="X", type=_numbers, help="requests a second; or several: 8,16,24")
    add(
        "--sweep",
        metavar="FIRST,TOKEN,GAP",
        type=_target,
        help="find the highest rate whose p99s are within so many ms: to the first token, of a "
        "request's time per token, and between tokens. It starts at --rate",
    )
    add = parser.add_argument_group("sampling (default: greedy)").add_argument
    add("--temperature", metavar="X", type=float, default=0.0)
    add("--top-k", metavar="N", type=int, default=0)
    add("--top-p", metavar="X", type=float, default=1.0)
    add("--logprobs", metavar="N", type=int, help="ask for logprobs, with so many alternatives")
    add("--json-schema", metavar="JSON", help="a JSON Schema that constrains every answer")
    about = "an adapter; if it is repeated, requests take each in turn"
    parser.add_argument(
        "--model", metavar="NAME", action="append", default=[], dest="models", help=about
    )
    add_target_flags(parser)
    args = parser.parse_args(argv)
    if not 0 <= args.top_k < 1 << 31:
        raise UsageError(f"--top-k must be from 0 to {(1 << 31) - 1}")
    if not 0 <= (args.logprobs or 0) < 1 << 31:
        raise UsageError(f"--logprobs must be from 0 to {(1 << 31) - 1}")
    if args.temperature == 0 and (args.top_k or args.top_p != 1):
        raise UsageError("--top-k and --top-p do nothing without a --temperature above 0")
    return args


def choose_workloads(args: argparse.Namespace) -> list[Workload]:
    own_shape = any(getattr(args, flag) is not None for flag in _SHAPE_FLAGS)
    if own_shape and args.workload is not None:
        raise UsageError("give --workload or a shape of your own, not both")
    if own_shape or (args.rate and args.workload is None):
        workloads = [_custom_workload(args, rate) for rate in args.rate or [None]]
    else:
        workloads = _named_workloads("A" if args.workload is None else args.workload, args.rate)
    if args.sweep and [bool(each.rate_per_s) for each in workloads] != [True]:
        raise UsageError("--sweep needs --workload P, or a shape of your own with one --rate")
    return workloads


def _numbers(text: str) -> list[float]:
    try:
        return [positive(float)(each) for each in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers with commas between") from None


def _target(text: str) -> Target:
    if len(limits := _numbers(text)) != len(Target.__struct_fields__):
        raise argparse.ArgumentTypeError(f"{text!r} is not three numbers, such as 500,15,40")
    return Target(*limits)


def _named_workloads(names: str, rates: list[float] | None) -> list[Workload]:
    letters = names.upper().replace(",", "")
    if not letters or not set(letters) <= WORKLOADS.keys():
        raise UsageError(f"--workload takes letters of {''.join(WORKLOADS)}, not {names!r}")
    workloads = [WORKLOADS[letter] for letter in letters]
    if not rates:
        return workloads
    if not all(each.rate_per_s for each in workloads):
        raise UsageError("--rate goes with --workload P, or with a shape of your own")
    return [each.at_rate(rate) for each in workloads for rate in rates]


def _custom_workload(args: argparse.Namespace, rate: float | None) -> Workload:
    if rate and args.streams:
        raise UsageError("give --streams or --rate, not both")
    if args.prompts and any(getattr(args, flag) for flag in _RANDOM_PROMPT_FLAGS):
        raise UsageError("--prompts goes with none of --prompt-tokens, --shared-prefix and --turns")
    streams = None if rate else args.streams or 1
    workload = Workload(
        name="custom",
        prompt_tokens=args.prompt_tokens or 512,
        output_tokens=args.output_tokens or 128,
        shared_prefix_tokens=args.shared_prefix or 0,
        requests=args.requests or streams or max(1, round((rate or 0) * OPEN_LOOP_S)),
        turns=args.turns or 1,
        prompt_file=args.prompts and args.prompts.name,
        streams=streams,
        rate_per_s=rate,
    )
    if workload.shared_prefix_tokens > workload.prompt_tokens:
        raise UsageError(f"--shared-prefix exceeds the prompt's {workload.prompt_tokens} tokens")
    if workload.requests < workload.lanes:
        raise UsageError(f"--requests must be at least --streams, which is {streams}")
    return workload
