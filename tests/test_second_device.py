"""The GPU's tests on a simulated device, which finds mixed devices and counts the host's waits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "files",
    ["test_waits.py test_data.py", pytest.param("test_scoring.py test_sampling.py", marks=pytest.mark.slow)],
)
def test_on_a_simulated_device(files):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files.split()]
    environment = os.environ | {"LLM_DATA_TEST_DEVICE": "simulated"}
    folder = Path(__file__).parent / "gpu"
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
