import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data.kernels.ragged import gather_spans, offsets_of, positions, row_index

SPANS = st.lists(st.tuples(st.integers(0, 10), st.integers(0, 10)), max_size=5)


@pytest.mark.parametrize(
    "values",
    [
        torch.arange(20),
        torch.arange(20) % 3 == 0,
        torch.arange(120).view(20, 2, 3).bfloat16(),
        torch.arange(40).view(2, 20).T,  # not contiguous, so it takes the path that a GPU takes
        torch.zeros(20, 0),
    ],
)
@given(SPANS)
def test_gather_agrees_with_slicing(values, spans):
    starts, lengths = torch.tensor(spans, dtype=torch.int64).view(-1, 2).T
    expected = torch.cat([values[:0], *(values[start : start + length] for start, length in spans)])
    assert torch.equal(gather_spans(values, starts, lengths), expected)


@given(st.lists(st.integers(0, 4), max_size=5))
def test_rows_and_positions(lengths):
    offsets = offsets_of(torch.tensor(lengths, dtype=torch.int32))
    assert row_index(offsets, sum(lengths)).tolist() == [r for r, n in enumerate(lengths) for _ in range(n)]
    assert positions(offsets, sum(lengths)).tolist() == [i for n in lengths for i in range(n)]
