"""The flags of every command that calls a server."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from headrace.cli.parser import CommandError, UsageError
from headrace.cli.variables import TARGET_VARIABLE, TOKEN_VARIABLE
from headrace.client import Client, HeadraceError, Tls
from headrace.client.connection import DEFAULT_TARGET, Connection
from headrace.wire.text_file import read_entries


def add_target_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    group.add_argument(
        "--target",
        metavar="HOST:PORT",
        default=os.environ.get(TARGET_VARIABLE) or DEFAULT_TARGET,
        help=f"the server (default: {DEFAULT_TARGET}) [{TARGET_VARIABLE}]",
    )
    group.add_argument(
        "--token-file",
        metavar="FILE",
        type=Path,
        help=f"send the first bearer token in this file (default: the value of {TOKEN_VARIABLE})",
    )
    group.add_argument("--tls", action="store_true", help="use TLS; the flags below imply it")
    group.add_argument("--tls-ca", metavar="FILE", help="who signed the server's certificate")
    group.add_argument("--tls-cert", metavar="FILE", help="our certificate, for mutual TLS")
    group.add_argument("--tls-key", metavar="FILE", help="its private key")
    group.add_argument("--tls-server-name", metavar="NAME", help="expect this name, not HOST")


@contextmanager
def connect(args: argparse.Namespace) -> Iterator[tuple[Client, Connection]]:
    """A client for the flags. A failed call inside the block ends the command in one line."""
    try:
        connection = _read_connection(args)
        client = Client(connection.target, tls=connection.tls, token=connection.token)
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    try:
        with client:
            yield client, connection
    except HeadraceError as error:
        if error.code is grpc.StatusCode.UNAVAILABLE:
            raise CommandError(f"{connection.target} is unavailable: {error.details}") from None
        raise CommandError(str(error)) from None


def _read_connection(args: argparse.Namespace) -> Connection:
    tls = Tls(args.tls_ca, args.tls_cert, args.tls_key, args.tls_server_name)
    if args.token_file is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    elif not (token := next(iter(read_entries(args.token_file)), None)):
        raise UsageError(f"{args.token_file} holds no token")
    return Connection(args.target, tls if args.tls or tls != Tls() else None, token)
