"""`headrace quantize`."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from headrace.cli.parser import Parser, UsageError, positive
from headrace.cli.worker_tools import parse_with_model
from headrace.server.process.download import resolve_checkpoint
from headrace.server.text.tokenizer import Tokenizer
from headrace.wire.logs import configure_logging
from headrace.wire.settings import EngineSettings
from headrace.wire.text_file import read_text

_LEAST_TOKENS = 256


def quantize(parser: Parser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("--bits", type=int, choices=[4, 3, 2], default=4, help="for each weight (default: 4)")
    add(
        "--calibration",
        metavar="FILE",
        type=Path,
        help="text like what the model will see (default: text that the model writes itself)",
    )
    add(
        "--calibration-tokens",
        metavar="N",
        type=positive(int),
        default=16384,
        help="how much of it to use (default: %(default)s)",
    )
    add(
        "--method",
        choices=["awq", "round"],
        default="awq",
        help="round needs no calibration and is quick, but loses more (default: awq)",
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="(default: auto)")
    args = parse_with_model(parser, argv, out="a new folder for the quantized checkpoint")
    if args.calibration and args.method == "round":
        raise UsageError("--method round takes no --calibration")
    if args.calibration_tokens < _LEAST_TOKENS:
        raise UsageError(f"--calibration-tokens must be at least {_LEAST_TOKENS}")
    text = read_text(args.calibration) if args.calibration else None

    configure_logging("worker")
    source = resolve_checkpoint(args.model, args.revision, EngineSettings())
    ids = None if text is None else Tokenizer(source).encode(text)
    if ids is not None and len(ids) < _LEAST_TOKENS:
        raise UsageError(f"{args.calibration} has {len(ids)} tokens; give at least {_LEAST_TOKENS}")
    from headrace.worker.tools.quantize.recipe import Recipe, quantize

    recipe = Recipe(
        bits=args.bits,
        method=args.method,
        text=ids,
        calibration_tokens=args.calibration_tokens,
        device=args.device,
    )
    # SIGTERM becomes an exception, so that the unfinished folder is removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        packing = quantize(source, args.out, recipe)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"Wrote {args.out}, in {packing}. `headrace serve` takes that folder as its MODEL.")
    return 0
