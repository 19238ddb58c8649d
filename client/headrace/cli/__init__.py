"""The `headrace` command. Only the chosen subcommand is imported, so each starts quickly."""

import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from headrace.cli.parser import CommandError, Parser, UsageError
from headrace.wire.errors import StartupError
from headrace.wire.text_file import UnreadableText

# Each is a function (parser, argv) -> exit status, which adds its own arguments and parses them.
_COMMANDS = {
    "serve": ("headrace.cli.serve:serve", "serve a model over gRPC"),
    "generate": ("headrace.cli.talk:generate", "stream the answer to one prompt"),
    "chat": ("headrace.cli.talk:chat", "talk with the served model"),
    "batch": ("headrace.cli.batch:batch", "answer a file of requests in OpenAI's batch format"),
    "bench": ("headrace.cli.bench:bench", "measure a server's throughput and latency"),
    "perplexity": ("headrace.cli.perplexity:perplexity", "score a text with the served model"),
    "quantize": ("headrace.cli.quantize:quantize", "make a checkpoint of 4, 3 or 2 bits"),
    "tune": ("headrace.cli.worker_tools:tune", "find the fastest kernels for a model on this GPU"),
    "profile": ("headrace.cli.worker_tools:profile", "show where a step's time goes on this GPU"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(argv)
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except (CommandError, StartupError) as error:
        print("headrace:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, UsageError | UnreadableText) else 1


def _dispatch(argv: Sequence[str]) -> int:
    parser = Parser(prog="headrace", description="A fast LLM inference service.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        choices.add_parser(name, help=summary)
    chosen = parser.parse_args(argv[:1])
    if chosen.version:
        from headrace.wire.version import installed_version

        print("headrace", installed_version())
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return 2
    function, summary = _COMMANDS[chosen.command]
    subparser = Parser(prog=f"headrace {chosen.command}", description=summary)
    return int(pkgutil.resolve_name(function)(subparser, argv[1:]))
