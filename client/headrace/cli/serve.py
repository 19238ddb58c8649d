"""`headrace serve`."""

from collections.abc import Sequence

from headrace.cli.parser import Parser
from headrace.cli.settings_flags import add_settings, list_settings, read_settings
from headrace.cli.variables import warn_of_unknown_variables
from headrace.server.settings import ServerSettings
from headrace.wire.logs import configure_logging
from headrace.wire.settings import EngineSettings


def serve(parser: Parser, argv: Sequence[str]) -> int:
    parser.usage = "%(prog)s MODEL [options]"
    add_settings(parser, "server", ServerSettings)
    add_settings(parser, "engine", EngineSettings)
    args = parser.parse_args(argv)
    server, engine = read_settings(args, ServerSettings), read_settings(args, EngineSettings)
    configure_logging("server", server.log_level)
    settings = [*list_settings(ServerSettings), *list_settings(EngineSettings)]
    warn_of_unknown_variables([each.variable for each in settings])

    from headrace.server.process import main  # only now, so that --help answers at once

    return main.serve(server, engine)
