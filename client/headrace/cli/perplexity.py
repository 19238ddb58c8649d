"""`headrace perplexity`: how well the served model predicts a text. Lower is better."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from headrace.cli.parser import Parser, UsageError, positive
from headrace.cli.target import add_target_flags, connect
from headrace.client import Client
from headrace.wire.text_file import read_text

_USUAL_CONTEXT = 2048
_PIECE_CHARS = 1 << 17  # so that a piece and its ids fit in a message


def perplexity(parser: Parser, argv: Sequence[str]) -> int:
    count, add = positive(int), parser.add_argument
    add("file", metavar="FILE", type=Path, help="a text file")
    add(
        "--context",
        metavar="N",
        type=count,
        help=f"tokens in each window (default: {_USUAL_CONTEXT}, or as many as the server takes)",
    )
    add("--max-tokens", metavar="N", type=count, help="use only so many from the text's start")
    add("--model", metavar="NAME", help="an adapter (default: the base model)")
    add("--json", action="store_true", help="print the result as JSON")
    add_target_flags(parser)
    args = parser.parse_args(argv)
    text = read_text(args.file)
    with connect(args) as (client, _):
        info = client.model_info()
        longest = info.max_sequence_len - 1  # an answer has at least one token
        context = args.context or min(_USUAL_CONTEXT, longest)
        if not 2 <= context <= longest:
            raise UsageError(f"--context must be 2 to {longest} with this server")
        windows = _windows(client, text, context, args.max_tokens)
        if not windows:
            raise UsageError(f"{args.file} has too few tokens to predict one")
        logprobs: list[float] = []
        for window in tqdm(windows, unit="window", leave=False, disable=None):
            scored = client.generate(window, max_tokens=1, prompt_logprobs=True, model=args.model)
            logprobs += scored.prompt_logprobs

    result = {
        "perplexity": math.exp(-statistics.fmean(logprobs)),
        "tokens": len(logprobs),
        "context": context,
        "model": args.model or info.model,
        "weights": info.quantization or info.dtype,
        "kv": info.kv_cache_dtype,
    }
    line = "perplexity {perplexity:.4f} over {tokens} tokens in windows of {context}"
    line += " ({model}; weights {weights}, KV {kv})"
    print(json.dumps(result) if args.json else line.format(**result))
    return 0


def _windows(client: Client, text: str, context: int, most: int | None) -> list[list[int]]:
    """The windows do not overlap. Each starts with the model's BOS, if it has one."""
    ids: list[int] = []
    for piece in _pieces(text):
        if most is None or len(ids) < most:
            ids += client.tokenize(piece, add_special_tokens=False)
    bare, marked = (client.tokenize("a", add_special_tokens=each) for each in (False, True))
    bos = marked[:1] if marked[:1] != bare[:1] else []
    ids, step = ids[:most], context - len(bos)
    windows = (bos + ids[start : start + step] for start in range(0, len(ids), step))
    return [window for window in windows if len(window) > 1]


def _pieces(text: str) -> Iterator[str]:
    """Cuts the text after a newline where there is one, so that few tokens change."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARS
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield text[start:end]
        start = end
