import pytest
import torch

from llm_data import Trajectories


@pytest.fixture
def batch():
    batch = Trajectories.from_lists(
        ids=[[4, 49151], [4, 6, 7], [8]],
        mask=[[0, 1], [0, 1, 1], [0]],
        log_probs=[[0, -0.123456], [0, -1, -2], [0]],
        reward=[1, 0.5, None],
        group="p p q".split(),  # noqa: SIM905
        info=["p", "p", {"q": "世界"}],
    )
    batch.tokens.extra["values"] = torch.arange(6.0)
    batch.tokens.extra["experts"] = torch.arange(12).view(6, 2)
    return batch
