"""The server process."""

import asyncio
import logging
import os
import sys

from headrace.server.settings import ServerSettings
from headrace.wire.errors import StartupError
from headrace.wire.logs import configure_logging
from headrace.wire.settings import EngineSettings

log = logging.getLogger(__name__)


def serve(server: ServerSettings, engine: EngineSettings) -> int:
    """Takes over this process, from its main thread, and returns its exit status."""
    configure_logging("server", server.log_level)
    _prepare_process()
    try:
        return asyncio.run(_run(server, engine))
    except StartupError as error:
        log.error("%s", error)
        return 1


def _prepare_process() -> None:
    # transformers imports torch if it can, which would cost seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Otherwise all prompts share one pool of threads, and small ones wait for huge ones.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Our children exec at once, so they need no fork support. gRPC's own log lines are not JSON.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # The event loop gives up the interpreter lock at each write, and must get it back soon from
    # a thread that renders a long chat.
    sys.setswitchinterval(0.0005)


async def _run(settings: ServerSettings, engine: EngineSettings) -> int:
    from headrace.server.process.lifecycle import Server  # gRPC reads its variables on import

    server = Server(settings, engine)
    status = await server.run()
    if server.downloading:
        os._exit(status)  # a download cannot be interrupted, and Python would wait for its threads
    return status
