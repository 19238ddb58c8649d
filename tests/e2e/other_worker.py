"""`headrace`, with the echo worker in place of the real one."""

import sys

from headrace.cli import main
from headrace.server import processes

if __name__ == "__main__":
    processes.MODULES["worker"] = "tests.e2e.echo_worker"
    sys.exit(main())
