"""Random batches, and a plain-list view of a batch to compare them by."""

import math

import torch
from hypothesis import strategies as st

from llm_data import Trajectories

TOKEN = st.tuples(
    st.sampled_from([0, 1, 2, 49151, 65536, 2**24 + 1, 2**40]), st.booleans(), st.floats(-20, 0, width=32)
)
JSON = st.none() | st.text(max_size=4) | st.dictionaries(st.text(max_size=2), st.integers(), max_size=2)
ROW = st.tuples(st.lists(TOKEN, max_size=7), st.none() | st.floats(-4, 4, width=32), st.integers(0, 2), JSON)


@st.composite
def row_lists(draw, min_rows=0):
    rows = draw(st.lists(ROW, min_size=min_rows, max_size=6))
    return {
        "ids": [[token for token, _, _ in row[0]] for row in rows],
        "mask": [[sampled for _, sampled, _ in row[0]] for row in rows],
        "log_probs": [[value if sampled else 0.0 for _, sampled, value in row[0]] for row in rows],
        "reward": [row[1] for row in rows],
        "group": [row[2] for row in rows],
        "info": [row[3] for row in rows],
    }


@st.composite
def batches(draw, min_rows=0):
    """A batch with an extra field on each part."""
    batch = Trajectories.from_lists(**draw(row_lists(min_rows)))
    batch.rows.extra["length"] = batch.lengths
    batch.turns.extra["even"] = torch.arange(len(batch.turns)) % 2 == 0
    batch.tokens.extra["pair"] = torch.arange(2 * len(batch.tokens)).view(-1, 2).bfloat16()
    return batch


def as_rows(batch):
    """One dict a row, with every field, read by plain slicing of lists."""
    bounds = {"tokens": batch.offsets.tolist(), "turns": batch.turn_offsets.tolist()}
    bounds["rows"] = range(len(batch) + 1)
    rows = [{"info": value} for value in batch.info]
    for key, values in batch.columns().items():
        if (part := key.partition(".")[0]) in bounds:
            flat = [None if isinstance(v, float) and math.isnan(v) else v for v in values.tolist()]
            for number, row in enumerate(rows):
                row[key] = flat[bounds[part][number] : bounds[part][number + 1]]
    return rows
