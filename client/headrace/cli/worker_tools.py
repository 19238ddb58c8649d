"""`headrace tune` and `headrace profile`, which run a model on the GPU without a server."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from headrace.cli.outputs import check_outputs
from headrace.cli.parser import Parser, UsageError, positive
from headrace.cli.settings_flags import add_settings, read_settings
from headrace.server.process.download import resolve_checkpoint
from headrace.wire.arithmetic import ceil_div
from headrace.wire.logs import configure_logging
from headrace.wire.settings import EngineSettings


def tune(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("--quantization", choices=["fp8", "int8"], help="as it will be served")
    parser.add_argument("--random-weights", action="store_true", help="do not read the weights")
    parser.add_argument("--kernels", choices=["auto", "portable"], default="auto", help="the path")
    args = parse_with_model(parser, argv)
    settings = EngineSettings(
        quantization=args.quantization, kernels=args.kernels, random_weights=args.random_weights
    )
    folder = _prepare(args, settings)
    from headrace.worker.tools.tune import tune

    path = tune(folder, settings, say=lambda line: print(line, flush=True))
    print(f"Wrote {path}. `headrace serve` uses it from its next start.")
    return 0


def profile(parser: Parser, argv: Sequence[str]) -> int:
    count, add = positive(int), parser.add_argument
    add("--rows", metavar="N", type=count, default=1, help="requests in the step (default: 1)")
    add("--context", metavar="N", type=count, default=512, help="tokens in each (default: 512)")
    add("--new-tokens", metavar="N", type=count, default=1, help="of those (default: 1, decoding)")
    add("--shared-prefix", metavar="N", type=count, default=0, help="tokens that the rows share")
    add("--trace", metavar="FILE", type=Path, help="write a Chrome trace here")
    add("--plot", metavar="FILE", type=Path, help="draw the table here, as .png, .svg or .pdf")
    add_settings(parser, "engine", EngineSettings)
    args = parse_with_model(parser, argv)
    settings = read_settings(args, EngineSettings)
    if args.new_tokens + args.shared_prefix > args.context:
        raise UsageError("--new-tokens and --shared-prefix together exceed --context")
    if settings.device == "cpu":
        raise UsageError("--device cpu: only a GPU can be profiled")
    if settings.tensor_parallel > 1 or settings.speculate:
        raise UsageError("only a plain step is profiled: drop --tensor-parallel and --speculate")
    check_outputs(args.trace, args.plot)
    folder = _prepare(args, settings)
    from headrace.worker.tools.profile import profile_step
    from headrace.worker.tools.rig import Rig, Step

    # The pool is no larger than the step needs, because measuring the card takes memory too.
    blocks = settings.kv_blocks or args.rows * ceil_div(args.context, settings.block_size)
    rig = Rig(folder, replace(settings, kv_blocks=blocks))
    step = Step(args.rows, args.context, args.new_tokens, args.shared_prefix)
    breakdown = profile_step(rig, step, args.trace)
    print(breakdown.table())
    if args.plot:
        breakdown.plot(args.plot)
    return 0


def parse_with_model(
    parser: Parser, argv: Sequence[str], out: str | None = None
) -> argparse.Namespace:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    if out:
        parser.add_argument("out", metavar="OUT", type=Path, help=out)
    parser.add_argument("--revision", metavar="TEXT", help="the hub's branch, tag or commit")
    return parser.parse_args(argv)


def _prepare(args: argparse.Namespace, settings: EngineSettings) -> Path:
    from headrace.worker.start.choices import require_gpu

    configure_logging("worker")
    require_gpu("this command")
    return resolve_checkpoint(args.model, args.revision, settings)
