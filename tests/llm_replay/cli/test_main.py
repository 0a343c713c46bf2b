import pytest

from llm_replay.cli import info
from llm_replay.cli.main import main


def test_a_crash_is_not_taken_for_a_finding(monkeypatch, capsys):
    monkeypatch.setattr(info, "run", lambda args: 1 / 0)
    assert main(["info", "store"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_flag_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["info", "store", "--js"])
    assert "unrecognized arguments: --js" in capsys.readouterr().err
