import pytest

from headrace.cli import main
from headrace.cli.parser import Parser
from headrace.cli.settings_flags import add_settings, read_settings
from headrace.wire.settings import EngineSettings


def test_a_flag_for_tests_is_hidden_but_works(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "share-gpu" not in shown and "tokens in a KV block (default: 16)" in shown
    add_settings(parser := Parser(), "engine", EngineSettings)
    assert read_settings(parser.parse_args(["--share-gpu"]), EngineSettings).share_gpu
