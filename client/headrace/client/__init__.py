"""Clients for a Headrace server. They need grpcio and protobuf, and nothing else."""

from headrace.client.admin import AdminClient
from headrace.client.aio import AsyncClient
from headrace.client.chats import Message, TextPart, as_message
from headrace.client.connection import ConnectionOptions, Tls
from headrace.client.errors import HeadraceError
from headrace.client.requests import ChatOptions, GenerateOptions, Prompt, build_request
from headrace.client.sync import Client

__all__ = [
    "AdminClient",
    "AsyncClient",
    "ChatOptions",
    "Client",
    "ConnectionOptions",
    "GenerateOptions",
    "HeadraceError",
    "Message",
    "Prompt",
    "TextPart",
    "Tls",
    "as_message",
    "build_request",
]
