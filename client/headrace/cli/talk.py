"""`headrace generate` and `headrace chat`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

import grpc

from headrace.cli.parser import CommandError, Parser, UsageError, positive
from headrace.cli.target import add_target_flags, connect
from headrace.client import Client, GenerateOptions, HeadraceError, Message, Prompt, build_request
from headrace.v1 import inference_pb2 as pb
from headrace.wire.text_file import decode, decode_lines


def generate(parser: Parser, argv: Sequence[str]) -> int:
    parser.add_argument("prompt", metavar="PROMPT", help="the question, or - for standard input")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text as it is, without the chat template"
    )
    args = _parse(parser, argv)
    if args.raw and (args.system is not None or args.template_var):
        raise UsageError("--system and --template-var need the chat template, which --raw skips")
    text = args.prompt
    if text == "-":
        text = "".join(decode([sys.stdin.buffer.read()], "standard input"))
    if not text:
        raise UsageError("the prompt is empty")
    prompt = text if args.raw else [*_opening(args), Message(role="user", content=text)]
    with connect(args) as (client, _):
        try:
            _print_answer(client, prompt, args)
        except HeadraceError as error:
            if error.code is grpc.StatusCode.FAILED_PRECONDITION:
                raise CommandError(f"{error.details}; add --raw to continue the text") from None
            raise
    return 0


def chat(parser: Parser, argv: Sequence[str]) -> int:
    args = _parse(parser, argv)
    with connect(args) as (client, _):
        info = client.model_info(timeout_s=args.timeout_s)
        if not info.has_chat_template:
            raise CommandError(f"{info.model} has no chat template; use `headrace generate --raw`")
        name = args.model or info.model
        _note(f"{name}: /clear starts again, Ctrl-C stops an answer, Ctrl-D leaves")
        history = _opening(args)
        for line in filter(None, map(str.strip, _read_lines())):
            if line == "/clear":
                history = _opening(args)
                continue
            asked = [*history, Message(role="user", content=line)]
            try:
                answer = _print_answer(client, asked, args)
            except KeyboardInterrupt:
                _note("stopped; that turn is forgotten")
            except HeadraceError as error:
                # A person can shorten the turn or try again. A script must not miss the failure.
                if not sys.stdin.isatty():
                    raise
                _note(str(error))
            else:
                history = [*asked, Message(role="assistant", content=answer)]
    return 0


def _parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    parser.add_argument("--model", metavar="NAME", help="an adapter (default: the base model)")
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    parser.add_argument(
        "--template-var",
        metavar="NAME=JSON",
        type=_template_variable,
        action="append",
        help="for the chat template, such as enable_thinking=false; may be repeated",
    )
    parser.add_argument("--timeout-s", metavar="X", type=positive(float), help="for each answer")
    parser.add_argument("--stats", action="store_true", help="print token counts and timings")
    group = parser.add_argument_group("sampling (defaults: the checkpoint's)")
    group.add_argument("--max-tokens", metavar="N", type=int, help="default: what fits")
    group.add_argument("--temperature", metavar="X", type=float, help="0 is greedy")
    group.add_argument("--top-k", metavar="N", type=int)
    group.add_argument("--top-p", metavar="X", type=float)
    group.add_argument("--min-p", metavar="X", type=float)
    group.add_argument("--repetition-penalty", metavar="X", type=float)
    group.add_argument("--seed", metavar="N", type=int)
    group.add_argument("--stop", metavar="TEXT", action="append", help="may be repeated")
    form = parser.add_argument_group("the answer's form").add_mutually_exclusive_group()
    form.add_argument("--json-schema", metavar="JSON", help="a JSON Schema that it must pass")
    form.add_argument("--regex", metavar="PATTERN", help="a regular expression that it must match")
    add_target_flags(parser)
    return parser.parse_args(argv)


def _template_variable(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f'{text!r} is not NAME=JSON, such as enable_thinking=false or date="today"'
        ) from None


def _opening(args: argparse.Namespace) -> list[Message]:
    return [] if args.system is None else [Message(role="system", content=args.system)]


def _read_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        # Not by lines of bytes, which would cut UTF-16's newline in half.
        yield from decode_lines(
            iter(lambda: os.read(sys.stdin.fileno(), 1 << 16), b""), "standard input"
        )
        return
    import readline  # noqa: F401  # gives input() editing and history

    with suppress(EOFError):
        while True:
            yield input("> ")


def _print_answer(client: Client, prompt: Prompt, args: argparse.Namespace) -> str:
    # The sampling flags are named after the options that they set.
    options: Any = {name: getattr(args, name, None) for name in GenerateOptions.__optional_keys__}
    options["template_variables"] = dict(args.template_var) if args.template_var else None
    try:
        build_request(prompt, **options)
    except ValueError as error:  # a number too large for its field, or text that is not Unicode
        raise UsageError(f"cannot make a request of this: {error}") from None
    pieces = []
    try:
        with closing(client.stream(prompt, timeout_s=args.timeout_s, **options)) as responses:
            for response in responses:
                pieces.append(response.text)
                print(response.text, end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    if args.stats:
        _note(_describe(response))
    elif response.finish_reason == pb.FINISH_REASON_LENGTH and args.max_tokens is None:
        _note("the answer was cut at the end of the context")
    return "".join(pieces)


def _describe(last: pb.GenerateResponse) -> str:
    usage, timings = last.usage, last.timings
    return (
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), "
        f"{usage.output_tokens} output tokens, first after {timings.first_token_s * 1e3:.0f} ms, "
        f"last after {timings.total_s * 1e3:.0f} ms"
    )


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr)
