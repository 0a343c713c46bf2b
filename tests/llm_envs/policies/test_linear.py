import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from llm_envs.policies.transformers.cpu.launch import KINDS, openmp
from llm_envs.policies.transformers.engines import speed_up
from llm_envs.policies.transformers.linear import linear


class Wrapper(torch.Tensor):
    """Like a DTensor or a quantized tensor, it has no values at its own address."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **(kwargs or {}))


@pytest.mark.parametrize("dtype", KINDS)
@given(
    rows=st.integers(0, 70),
    outputs=st.integers(6, 40) | st.just(1601),
    vectors=st.integers(1, 9) | st.just(300),
    threads=st.integers(1, 3),
    biased=st.booleans(),
)
def test_every_edge_is_rounded_once_from_the_exact_result(dtype, rows, outputs, vectors, threads, biased):
    torch.manual_seed(0)  # Sums of small integers are exact in float32, in any order.
    x, weight = (torch.randint(-9, 10, (8 * vectors, n)).to(dtype).T for n in (rows, outputs))
    bias = torch.randint(-9, 10, [outputs]).to(dtype) if biased else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        result = linear(weight.contiguous(), bias, x[None])
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    torch.testing.assert_close(result[0], expected.to(dtype), atol=0, rtol=0 if openmp() else 0.02)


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


@torch.inference_mode()
def test_inputs_that_cannot_be_read_by_address_go_to_torch():
    module, x = torch.nn.Linear(512, 256), torch.randn(5, 512)
    expected = module(x)
    speed_up(module)
    torch.testing.assert_close(module(input=x), expected)
    torch.testing.assert_close(module(x.to_sparse()), expected)
    torch.testing.assert_close(module(Wrapper(x)), expected)
    with torch.autocast("cpu"):
        assert module(x).dtype == torch.bfloat16


@torch.no_grad()
def test_a_nan_survives_rounding_to_bfloat16():
    weight, x = torch.ones(2, 8, 8, dtype=torch.bfloat16)
    x[3, 0], x[4, 0] = torch.nan, torch.inf
    torch.testing.assert_close(linear(weight, None, x), x @ weight.T, equal_nan=True)


@torch.no_grad()
def test_a_hook_may_swap_the_weight():
    module, x = torch.nn.Linear(512, 256, bias=False), torch.randn(5, 512)
    module.register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "data", torch.zeros(256, 512)))
    speed_up(module)
    assert not module(x).any()


@torch.no_grad()
def test_a_freed_weight_is_an_error_and_not_a_crash():
    if openmp() is None:
        pytest.skip("The kernel does not run on this machine")
    module = torch.nn.Linear(512, 256)
    speed_up(module)
    module.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="memory was freed"):
        module(torch.randn(5, 512))


@pytest.mark.parametrize(
    ("platform", "capability"),
    [("darwin", "AVX2"), ("win32", "AVX2"), ("linux", "SVE256"), ("linux", "DEFAULT")],
)
def test_other_systems_and_processors_are_left_to_torch(monkeypatch, platform, capability):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        launch = openmp.__wrapped__()
    assert launch is None


FORKING = """
import os, signal, torch
from llm_envs.policies.transformers.linear import linear

def check():
    signal.alarm(100)
    torch.testing.assert_close(linear(weight, None, x), x @ weight.T, atol=1e-3, rtol=0)

weight, x = torch.randn(256, 512), torch.randn(5, 512)
torch.set_num_threads(2)
check()
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
torch.set_num_threads(1)  # GNU OpenMP's threads are lost in a fork, so torch itself needs this.
check()
os._exit(0)
"""


def test_it_runs_with_nowhere_to_cache_and_in_a_forked_child():
    if openmp() is None:
        pytest.skip("The kernel does not run on this machine")
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert subprocess.run([sys.executable, "-c", FORKING], env=os.environ | nowhere).returncode == 0
