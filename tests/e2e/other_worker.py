"""`headrace`, with the module WORKER_MODULE in place of the real worker."""

import os
import sys

from headrace.cli import main
from headrace.server.process import children

if __name__ == "__main__":
    children.MODULES["worker"] = os.environ["WORKER_MODULE"]
    sys.exit(main())
