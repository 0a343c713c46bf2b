"""Each attention kernel against dense attention under a mask that is built from the rows themselves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data.models.mixing import Options
from llm_data.scoring.attention import flash, flex, interface, tiles
from llm_data.scoring.attention.tree import TreeMask
from llm_data.scoring.model_input import tree_layout

# A row is a few runs, each a token repeated. Long runs cross the kernels' blocks.
RUNS = st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 30, 140]))
ROWS = st.lists(st.lists(RUNS, min_size=1, max_size=3), min_size=1, max_size=5)
DEEP = [[(0, 600), (1, 30), (a, 20), (b, 70)] for a in (2, 3) for b in (4, 5)] + [[(9, 3)]]
VARIANTS = {
    "plain": (None, Options(0.3)),
    "window": (150, Options(0.3)),
    "soft cap": (None, Options(0.3, softcap=0.8)),
    "sinks": (40, Options(0.3, sinks=torch.tensor([0.0, 1.0, -1.0, 3.0]))),
}


def tree_of(runs, window=None):
    """The tree's mask, and the same as a matrix."""
    rows = [[token for token, count in row for _ in range(count)] for row in runs]
    lengths = [len(row) for row in rows]
    ids = torch.tensor([i for row in rows for i in row])
    layout = tree_layout(ids, torch.tensor(lengths), None, keys=ids)
    seen = torch.zeros(2 * layout.input_ids.shape[1:], dtype=torch.bool)
    for slots in layout.slots.split(lengths):
        causal = torch.ones(len(slots), len(slots), dtype=torch.bool).tril()
        seen[slots[:, None], slots] = causal if window is None else causal.triu(1 - window)
    tree = layout.tree
    earliest = None if window is None else (tree.depths - window + 1).clamp(min=0)
    return TreeMask(tree.ends, tree.depths, earliest), seen


def inputs(size, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(1, size, h, 16, device=device).transpose(1, 2).requires_grad_() for h in (4, 2, 2)]


def dense(query, key, value, seen, options):
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    logits = query @ key.mT * options.scale
    odds = (logits if options.softcap is None else (logits / options.softcap).tanh() * options.softcap).exp()
    odds = odds * seen.to(odds.device)
    sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    return (odds / (odds.sum(-1, keepdim=True) + sinks) @ value).transpose(1, 2)


def assert_agrees(attend, runs, window, options, device="cpu"):
    mask, seen = tree_of(runs, window)
    given_inputs = inputs(len(seen), device)
    got, expected = attend(*given_inputs, mask, options), dense(*given_inputs, seen, options)
    weights = torch.randn_like(expected)
    got, expected = ((x, *torch.autograd.grad(x, given_inputs, weights)) for x in (got, expected))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@given(ROWS)
def test_the_cpu_kernel(runs):
    assert_agrees(flash.attend, runs, *VARIANTS["plain"])


@pytest.mark.parametrize(
    "runs", [DEEP, [[(a, 60)] for a in range(3)], [[(0, 9), (1, 60)], [(0, 9), (2, 60)], [(3, 60)]]]
)
def test_the_cpu_kernel_on_a_deep_tree_and_on_leaves_of_one_length(runs):
    assert_agrees(flash.attend, runs, *VARIANTS["plain"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiles(variant):
    assert_agrees(tiles.attend, DEEP, *VARIANTS[variant])


def assert_blocks_cover(mask, seen):
    """The kernel reads the listed blocks alone, and applies the mask only in the partial ones."""
    blocks = flex.blocks_of(mask, torch.device("cpu"))

    def covered(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        marked = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
        return marked.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)

    partial, full, *by_key = map(covered, blocks.lists[::2], blocks.lists[1::2])
    allowed = blocks.sees(torch.arange(len(full))[:, None], torch.arange(full.shape[1]))
    expected = torch.zeros_like(full)
    expected[: len(seen), : seen.shape[1]] = seen
    assert not (partial & full).any()
    assert torch.equal(full | partial & allowed, expected)
    assert torch.equal(torch.stack(by_key), torch.stack([partial, full]).mT)


@given(ROWS, st.sampled_from([0, 260]), st.sampled_from([None, 1, 100, 300]))
def test_the_gpu_kernel_reads_every_block_that_is_seen_and_masks_all_but_whole_ones(runs, stem, window):
    assert_blocks_cover(*tree_of([[(7, stem), *row] for row in runs], window))


def test_the_gpu_kernel_skips_the_blocks_of_other_branches():
    mask, _ = tree_of([[(0, 256), (reply, 128)] for reply in range(1, 5)])
    partial, _, full, *_ = flex.blocks_of(mask, torch.device("cpu")).lists
    assert partial.flatten().tolist() == [1] * 6
    assert full.flatten().tolist() == [0, 1, 2, 2, 2, 2]


@pytest.fixture(params=["own", pytest.param("gpu", marks=pytest.mark.slow)])
def path(request):
    """A CPU's own kernels, or the GPU's path."""
    if request.param == "gpu":
        request.getfixturevalue("graphs")
    return request.param


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_piece_below_a_carried_path_gets_the_answers_of_the_whole_tree(variant, path):
    (window, options), start = VARIANTS[variant], 555
    whole, seen = tree_of(DEEP[:4], window)
    earliest = None if window is None else whole.earliest[start:]
    piece = TreeMask(whole.ends[start:] - start, whole.depths[start:], earliest)
    query, key, value = given_inputs = inputs(len(seen))
    above = [(key[:, :, span], value[:, :, span]) for span in (slice(500), slice(500, start))]
    got = interface.attend(*(x[:, :, start:] for x in given_inputs), piece, options, above)
    expected = dense(query, key, value, seen, options)[:, start:]
    weights = torch.randn_like(expected)
    got, expected = ((x, *torch.autograd.grad(x, given_inputs, weights)) for x in (got, expected))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("start", [0, 100])
def test_a_slot_sees_ahead_within_an_image(start, path):
    """The image crosses the kernels' blocks, and is longer than the window."""
    whole, seen = tree_of(DEEP[:4], window=150)
    ahead = torch.zeros_like(whole.ends)
    ahead[120:400] = torch.arange(280).flip(0)
    seen[120:400, 120:400] |= torch.ones(280, 280, dtype=torch.bool).triu()
    piece = TreeMask(
        whole.ends[start:] - start, whole.depths[start:], whole.earliest[start:], 0, ahead[start:]
    )
    query, key, value = given_inputs = [x.detach() for x in inputs(len(seen))]
    above = [(key[:, :, :start], value[:, :, :start])] if start else []
    got = interface.attend(*(x[:, :, start:] for x in given_inputs), piece, Options(0.3), above)
    torch.testing.assert_close(
        got, dense(query, key, value, seen, Options(0.3))[:, start:], atol=1e-4, rtol=0
    )
    whole.ahead = ahead
    assert_blocks_cover(whole, seen)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "window", "soft cap"])
def test_the_gpu_path_compiled_for_a_cpu(variant):
    """Inductor's kernel for a CPU skips blocks as the GPU's does. It has no backward and no log-sum-exp."""
    window, options = VARIANTS[variant]
    for runs in (DEEP, DEEP[-1:]):
        mask, seen = tree_of(runs, window)
        given_inputs = [x.detach() for x in inputs(len(seen))]
        expected = dense(*given_inputs, seen, options)
        torch.testing.assert_close(flex.attend(*given_inputs, mask, options), expected, atol=1e-4, rtol=1e-4)
