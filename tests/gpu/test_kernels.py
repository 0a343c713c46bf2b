"""The attention kernel that the device gets, against dense attention. On CUDA, inductor compiles it."""

import pytest
import torch
from torch._dynamo.utils import counters

from llm_data.models.mixing import Options
from llm_data.scoring.attention import interface
from tests.llm_data.scoring.test_attention import DEEP, VARIANTS, dense, tree_of
from tests.llm_data.scoring.test_compilations import student, train_on_changing_shapes

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# The widths of keys and values in SmolLM2, Phi-2, Qwen3, DeepSeek-V3 and Gemma.
WIDTHS = [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)]


@pytest.fixture(autouse=True)
def compiled():
    """A function that gives the number of graphs compiled so far."""
    torch.compiler.reset()
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("variant", "dtype", "widths"),
    [
        *((variant, torch.float32, (16, 16)) for variant in VARIANTS),
        *(("plain", torch.bfloat16, widths) for widths in WIDTHS),
        ("plain", torch.float32, (256, 256)),
        ("sinks", torch.float16, (64, 64)),
    ],
    ids=str,
)
def test_values_and_gradients(variant, dtype, widths, device, compiled):
    window, options = VARIANTS[variant]
    torch.manual_seed(0)
    for runs in (DEEP, [[(0, 256)]], [[(0, 2)]]):
        mask, seen = tree_of(runs, window)
        shapes = [(4, widths[0]), (2, widths[0]), (2, widths[1])]
        given = [torch.randn(1, heads, len(seen), width).to(dtype) for heads, width in shapes]
        given += [] if options.sinks is None else [options.sinks]
        weights, results = torch.randn(1, len(seen), 4, widths[1]), []
        for attend, tree, like in ((interface.attend, mask, (device, dtype)), (dense, seen, ("cpu", float))):
            query, key, value, *sinks = inputs = [x.to(*like, copy=True).requires_grad_() for x in given]
            settings = Options(widths[0] ** -0.5, options.softcap, 0.0, *sinks)
            output = attend(query, key, value, tree, settings)
            results.append([output, *torch.autograd.grad(output, inputs, weights.to(output))])
        for got, expected in zip(*results, strict=True):
            assert (got.cpu() - expected).norm() < TOLERANCES[dtype] * (expected.norm() + 1)
    assert compiled() == (device.type == "cuda")


def test_fifty_batches_with_lora_and_references_take_two_graphs(device, compiled):
    train_on_changing_shapes(student().to(device), 50)
    assert compiled() == 2 * (device.type == "cuda")
