"""`headrace batch`."""

import argparse
import dataclasses
import os
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from io import BufferedReader
from pathlib import Path

from headrace.batch.answering import answer
from headrace.batch.backlog import Backlog
from headrace.batch.lines import BatchError, WrongFile
from headrace.batch.output import Output
from headrace.batch.progress import Progress
from headrace.batch.remote import Remote
from headrace.cli.parser import CommandError, Parser, UsageError, positive
from headrace.cli.target import add_target_flags, connect
from headrace.client.retrying import PATIENCE_S

_SLOW_BYTES = 16 << 20  # reading more takes a second or longer


def batch(parser: Parser, argv: Sequence[str]) -> int:
    add = parser.add_argument
    add("source", metavar="IN", type=Path, help="JSON lines, with custom_id, method, url and body")
    add("out", metavar="OUT", type=Path, help="gets a result for each; run again to resume")
    add(
        "--patience-s",
        metavar="X",
        type=positive(float),
        default=PATIENCE_S,
        help=f"longest wait for a server that has gone (default: {PATIENCE_S:g})",
    )
    add_target_flags(parser)
    args = parser.parse_args(argv)
    try:
        _run(args)
    except WrongFile as error:
        raise UsageError(str(error)) from None
    except BatchError as error:
        raise CommandError(str(error)) from None
    except sqlite3.OperationalError as error:
        raise CommandError(
            f"cannot keep a temporary copy of {args.source}: {error}; set TMPDIR to a folder "
            "with room for it"
        ) from None
    return 0


def _run(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        enter = stack.enter_context
        source = enter(_open(args.source, args.out))
        client, connection = enter(connect(args))
        info = client.model_info(timeout_s=30)
        # gRPC's one retry goes to the next replica. The feeder makes the others, at its own pace.
        channel = enter(dataclasses.replace(connection, retries=1).open())
        remote = Remote(connection, channel, info, args.patience_s)
        output, backlog = enter(closing(Output(args.out))), enter(closing(Backlog()))
        if os.fstat(source.fileno()).st_size > _SLOW_BYTES:
            print(f"reading {args.source}", file=sys.stderr)
        backlog.read(source, output)
        if gone := sorted(backlog.models - remote.models):
            warning = f"{args.out} has answers of {gone[0]!r}, which the server lacks"
            print(f"warning: {warning}", file=sys.stderr)
        remote.models |= backlog.models
        output.begin()
        progress = enter(closing(Progress(backlog.total, backlog.done, backlog.failed)))
        try:
            for result in enter(closing(answer(backlog, remote))):
                if result:
                    output.append(result.data)
                    progress.add(result)
                progress.tick(remote.retrying.outage)
            output.finish()
        except BaseException:
            progress.close()
            print(f"{progress.summary()}; the same command resumes", file=sys.stderr)
            raise
    print(progress.summary(), file=sys.stderr)


def _open(source: Path, out: Path) -> BufferedReader:
    try:
        if out.exists() and source.samefile(out):
            raise UsageError(f"IN and OUT are the same file, {source}")
        return source.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
