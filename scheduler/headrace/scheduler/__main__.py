"""`python -m headrace.scheduler LAUNCH`, as the server starts it."""

import logging
import socket
import sys
from contextlib import suppress

from headrace.scheduler.process.loop import serve
from headrace.scheduler.process.server_link import ServerGone, ServerLink
from headrace.scheduler.process.workers import WorkerFailed, Workers
from headrace.wire.child import become_child
from headrace.wire.logs import configure_logging
from headrace.wire.plan import Fatal

log = logging.getLogger(__name__)


def main() -> int:
    launch = become_child()
    configure_logging("scheduler")
    assert launch.server_fd is not None, "the scheduler is given a socket to the server"
    server = ServerLink(socket.socket(fileno=launch.server_fd))
    try:
        serve(launch.settings, server, Workers(launch.channels))
    except ServerGone:
        return 0
    except WorkerFailed as failure:
        reason = str(failure)
    except Exception as bug:
        log.exception("the scheduler failed")
        reason = f"the scheduler failed: {bug!r}"
    with suppress(ServerGone):
        server.send_last(Fatal(reason))
    return 1


if __name__ == "__main__":
    sys.exit(main())
