"""Random batches with tool tokens and episodes of several rows, and a model small enough to reason about."""

import random
from itertools import accumulate

import torch

from llm_data import Scores, Trajectories

WORDS = 11


def episodes(seed, groups=3, size=3, most_rows=3):
    """Shuffled rows whose advantage and reward are shared by each episode."""
    rng, rows = random.Random(seed), []
    for episode in range(groups * size):
        reward, advantage = rng.random(), rng.gauss(0, 1)
        for segment in range(rng.randint(1, most_rows)):
            mask = [False, *(rng.random() < 0.6 for _ in range(rng.randint(0, 8))), segment == 0]
            fields = {"episode_id": episode, "group_id": episode // size, "segment": segment}
            rows.append((mask, fields | {"reward": reward, "advantage": advantage, "group_size": size}))
    rng.shuffle(rows)
    mask = [flag for flags, _ in rows for flag in flags]
    batch = Trajectories.from_flat(
        [rng.randrange(WORDS) for _ in mask],
        [0, *accumulate(len(flags) for flags, _ in rows)],
        mask,
        [-rng.uniform(1.5, 3) * flag for flag in mask],
        rows={name: [fields[name] for _, fields in rows] for name in rows[0][1]},
    )
    batch.tokens.extra["ref_log_probs"] = torch.tensor([-rng.uniform(1.5, 3) for _ in mask])
    return batch


def steps_by_episode(batch):
    """For each episode, the flat indices of its policy tokens, in order."""
    found = {}
    for row in sorted(range(len(batch)), key=lambda row: int(batch.rows.segment[row])):
        span = range(batch.offsets[row], batch.offsets[row + 1])
        found.setdefault(int(batch.rows.episode_id[row]), []).extend(i for i in span if batch.tokens.mask[i])
    return found


def near(batch, seed, spread=0.3):
    """Scores about the recorded log-probs, as leaves of the graph."""
    noise, entropy = torch.randn(2, len(batch.tokens.ids), generator=torch.Generator().manual_seed(seed))
    return Scores(
        (batch.tokens.log_probs + spread * noise).requires_grad_(), entropy=entropy.abs().requires_grad_()
    )


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        table = torch.randn(WORDS, WORDS, generator=torch.Generator().manual_seed(0))
        self.table = torch.nn.Parameter(0.3 * table)

    def forward(self, ids):
        log_probs = self.table[ids.roll(1)].log_softmax(-1)
        return log_probs.gather(1, ids[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)
