import functools

import pytest

from tests.llm_gate.outside import Outside


@pytest.fixture
def outside(tmp_path):
    """Makes a repository whose first commit holds the given files."""
    return functools.partial(Outside, tmp_path / "my project")
