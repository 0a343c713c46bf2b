"""Batches in which every field has a value of its own, so that a conversion cannot lose one unnoticed."""

import torch
from hypothesis import strategies as st

from llm_data import Trajectories

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
EXTRAS = st.dictionaries(
    st.tuples(
        st.sampled_from(["rows", "turns", "tokens"]), st.sampled_from(["a", "é b", "x.extra.y", "ids"])
    ),
    st.tuples(
        st.sampled_from([torch.bfloat16, torch.float16, torch.float64, torch.uint8, torch.int64, torch.bool]),
        st.sampled_from([(), (1,), (2, 3)]),
    ),
    max_size=3,
)


def make_batch(masks, seed=0, extras=None, info=None, vocab=2**40):
    generator = torch.Generator().manual_seed(seed)

    def integers(high, *size):
        return torch.randint(high, size, generator=generator)

    def uniform(*size):
        return torch.rand(size, generator=generator) * 0.9 + 0.05

    ids = [integers(vocab, len(mask)).tolist() for mask in masks]
    log_probs = [(-uniform(len(mask)) * torch.tensor(mask)).tolist() for mask in masks]
    count = len(masks)
    batch = Trajectories.from_lists(ids, masks, log_probs, uniform(count), integers(3, count), info=info)
    for name in "prompt_id", "parent_id", "top_k", "log_prob_top_k", "finish":
        setattr(batch.rows, name, integers(7, count))
    for name in "advantage", "temperature", "top_p", "log_prob_temperature", "log_prob_top_p":
        setattr(batch.rows, name, uniform(count))
    batch.turns.role = integers(5, len(batch.turns))
    batch.turns.reward = uniform(len(batch.turns)).where(batch.turns.role != 1, torch.nan)
    batch.tokens.version = integers(9, len(batch.tokens)).where(batch.tokens.mask, -1)
    for (part, name), (dtype, shape) in (extras or {}).items():
        values = getattr(batch, part)
        values.extra[name] = ((uniform(len(values), *shape) * 100).floor() % 3 * 33.3).to(dtype)
    return batch


@st.composite
def batches(draw, masks=None, min_rows=0):
    rows = draw(
        st.lists(
            st.lists(st.booleans(), max_size=6) if masks is None else masks, min_size=min_rows, max_size=5
        )
    )
    info = [draw(JSON) for _ in rows]
    return make_batch(rows, draw(st.integers(0, 99)), draw(EXTRAS), info)


ROLLOUT_MASKS = st.builds(
    lambda prompt, rest: [False] * prompt + [True] + rest,
    st.integers(1, 4),
    st.lists(st.booleans(), max_size=5),
)
MASKS = [[False, False, True, True, False, True], [False, True], [False, False, False, True]]
