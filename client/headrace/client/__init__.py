"""Clients for a Headrace server. They need grpcio and protobuf, and nothing else."""

from headrace.client.aio import AsyncClient
from headrace.client.connection import ConnectionOptions, Tls
from headrace.client.errors import HeadraceError
from headrace.client.requests import GenerateOptions, Message, Prompt, TextPart, build_request
from headrace.client.sync import Client

__all__ = [
    "AsyncClient",
    "Client",
    "ConnectionOptions",
    "GenerateOptions",
    "HeadraceError",
    "Message",
    "Prompt",
    "TextPart",
    "Tls",
    "build_request",
]
