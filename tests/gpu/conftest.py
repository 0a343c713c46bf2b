"""These tests run on the device that ``LLM_DATA_TEST_DEVICE`` names: cuda, cpu or simulated.

They download nothing, and import only what ``scripts/gpu.py`` checks for.
"""

import os

import pytest
import torch

from tests.gpu import simulated

DEVICE = os.environ.get("LLM_DATA_TEST_DEVICE")
if DEVICE is None:
    collect_ignore_glob = ["test_*.py"]
elif DEVICE == simulated.NAME:
    simulated.install()


@pytest.fixture(scope="session")
def device():
    torch.backends.cudnn.allow_tf32 = False  # By default a float32 convolution keeps only 10 bits.
    return torch.empty(0, device=DEVICE).device
