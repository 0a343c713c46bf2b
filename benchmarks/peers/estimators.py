"""Returns and advantages

32 rows of 512 steps in float32, with gamma 0.99 and lambda 0.95. TorchRL gets the padded tensors that it
expects, made beforehand, and the faster of its loop and its vectorised form counts. Ours includes the checks
on its input.
"""

from functools import partial

import torch
from torchrl.objectives.value import functional

from benchmarks.peers.harness import race
from llm_data import gae, td_returns

ROWS, STEPS, GAMMA, LAMBDA = 32, 512, 0.99, 0.95


def run():
    rewards, values = torch.randn(2, ROWS, STEPS, 1)
    following, done = values.roll(-1, 1), torch.zeros(ROWS, STEPS, 1, dtype=torch.bool)
    done[:, -1] = True
    flat = (rewards.flatten(), values.flatten(), torch.arange(ROWS + 1) * STEPS, GAMMA, LAMBDA)
    for case, ours, name, padded in (
        ("GAE", gae, "generalized_advantage_estimate", (values, following, rewards, done)),
        ("TD(lambda)", td_returns, "td_lambda_return_estimate", (following, rewards, done)),
    ):
        forms = {"TorchRL loop": name, "TorchRL vectorised": f"vec_{name}"}
        peers = {
            label: partial(getattr(functional, form), GAMMA, LAMBDA, *padded) for label, form in forms.items()
        }
        for peer in peers.values():
            torch.testing.assert_close(_flat(peer()), _flat(ours(*flat)), rtol=1e-3, atol=1e-3)
        yield race(case, partial(ours, *flat), peers)


def _flat(result):
    return torch.stack(result).flatten() if isinstance(result, tuple) else result.flatten()
