import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_envs.policies.transformers.linear import MAX_ROWS, linear, speed_up


@given(
    rows=st.integers(0, MAX_ROWS + 1),
    outputs=st.integers(1, 40),
    vectors=st.integers(1, 9),
    threads=st.integers(1, 3),
    biased=st.booleans(),
)
def test_every_edge_matches_float64(rows, outputs, vectors, threads, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(8 * vectors, rows).T[None], torch.randn(outputs, 8 * vectors)
    bias = torch.randn(outputs) if biased else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        result = linear(weight, bias, x)
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    torch.testing.assert_close(result, expected.float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "layer", [(512, 256, torch.float32), (513, 256, torch.float32), (512, 256, torch.bfloat16)]
)
@torch.inference_mode()
def test_a_layer_gives_the_same_whether_or_not_the_kernel_serves_it(layer):
    inputs, outputs, dtype = layer
    module, x = torch.nn.Linear(inputs, outputs, dtype=dtype), torch.randn(5, inputs, dtype=dtype)
    expected = module(x)
    speed_up(module)
    torch.testing.assert_close(module(x), expected)
