import pickle

import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data import Trajectories
from llm_data.shipping import receive_batch, ship, view_tensors

DTYPES = [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float32]


@given(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.booleans())
def test_any_tensor_comes_back(dtype, shape, strided):
    tensor = torch.randint(0, 100, (*shape, 2)).to(dtype)[..., 1]
    tensor = tensor if strided else tensor.contiguous()
    (back,) = view_tensors(pickle.loads(pickle.dumps(ship({"x": tensor})))).values()
    assert back.dtype == dtype
    assert torch.equal(back, tensor)


def test_a_received_batch_is_equal_and_shares_no_memory():
    batch = Trajectories.from_lists([[1, 2, 3], [4]], [[False, True, True], [False]], info=[{"a": 1}, None])
    batch.tokens.extra["values"] = torch.ones(4, 2, dtype=torch.bfloat16)
    received = receive_batch(ship(batch.columns()))
    assert received == batch
    received.tokens.ids.zero_()
    assert batch.tokens.ids.tolist() == [1, 2, 3, 4]
