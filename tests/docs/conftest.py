import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.llm_data.scoring.models import tiny_model

TUTORIALS = Path(__file__).parents[2] / "docs" / "tutorials"


@pytest.fixture(scope="session")
def tiny_folder(tokenizer, tmp_path_factory):
    """A tiny untrained Llama and SmolLM2's tokenizer, saved for a script's ``--model``."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tutorial(tmp_path, monkeypatch, capsys):
    """``tutorial("grpo", "--steps", 2)`` runs that script in ``tmp_path``.

    The result has the script's globals as attributes, and its output as ``printed``.
    """
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        script = str(TUTORIALS / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        names = runpy.run_path(script, run_name="__main__")
        return SimpleNamespace(**names, printed=capsys.readouterr().out)

    return run
