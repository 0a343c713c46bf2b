"""How often the host waits for the device, and two more things that only a simulated one can show.

The first wait drains a GPU's queue and each further one costs a round trip, so none may repeat for each
layer, row or chunk. Waits inside transformers' own forward are not counted.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed import fake_pg

from llm_data import Scores, backward, gae, group_advantages, policy_loss, score
from llm_data.scoring import head, support_head
from llm_data.scoring.attention import flex
from llm_replay import LazyTensorStorage, ReplayBuffer
from llm_replay.storages import devices
from tests.gpu import simulated
from tests.gpu.test_scoring import model_of
from tests.llm_data.objectives.batches import episodes
from tests.llm_data.objectives.test_totals import LOSSES
from tests.llm_data.scoring.models import forest, plain_scores
from tests.llm_data.scoring.test_attention import DEEP, tree_of
from tests.llm_data.scoring.test_backward import rollouts
from tests.llm_data.scoring.test_support import with_sets
from tests.llm_envs.policies.contract import SHORT, endless
from tests.llm_envs.policies.tiny import policy_of, replies
from tests.llm_replay.rows import rich


@pytest.fixture(autouse=True)
def _only_simulated(device):
    if device.type != simulated.NAME:
        pytest.skip("waits are counted on the simulated device")


def waits_of(work):
    with simulated.waits() as found:
        work()
    return {place: count for place, count in found.items() if not place.startswith("transformers/")}


def assert_at_most(most, found):
    assert sum(found.values()) <= most, str({place: n for place, n in found.items() if n})


def test_the_device_refuses_what_cuda_does_and_notes_each_wait(device):
    x, index = torch.ones(3, device=device), torch.tensor([0])
    for mixed in (lambda: x + torch.ones(3), lambda: x.index_select(0, index), x.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mixed()
    for waiting in (
        x.cpu,
        x.nonzero,
        x[0].item,
        lambda: x[index],
        lambda: x[x > 0],
        lambda: index.to(device),
    ):
        assert sum(waits_of(waiting).values()) == 1


@pytest.mark.parametrize(
    ("case", "most"), [("llama", 6), ("qwen3_5_text", 6), ("gemma2", 7), ("kept sets", 8), ("teacher", 14)]
)
def test_score_and_its_backward(case, most, device, monkeypatch):
    """A batch on the device is read back to plan the tree. Nothing waits after that."""
    monkeypatch.setattr(head, "_GPU_CHUNK", 3000)
    monkeypatch.setattr(support_head, "_GPU_BLOCK", 8)
    model = model_of(case if case in ("qwen3_5_text", "gemma2") else "llama").to(device)
    batch = (with_sets(forest(), least=0)[0] if case == "kept sets" else forest()).to(device)
    keywords = {"teacher": model} if case == "teacher" else {}
    few = batch[:2]
    score(model, few, **keywords)
    small, large = (
        waits_of(lambda b=b: score(model, b, **keywords).log_probs.sum().backward()) for b in (few, batch)
    )
    assert_at_most(most, large)
    assert small == large


def test_score_waits_only_for_its_result_if_the_batch_is_on_the_host(device):
    model = model_of(num_hidden_layers=3).to(device)
    score(model, forest())
    assert_at_most(1, waits_of(lambda: score(model, forest())))


@pytest.mark.parametrize(("where", "most"), [("cpu", 2), (simulated.NAME, 12)])
def test_backward_waits_by_the_piece_and_not_by_the_layer(where, most, device):
    """With the batch on the device, each piece's rows are selected and its loss is checked there."""
    batch, found = rollouts(model_of()).to(where), []
    for layers in (1, 2):
        model, passes = model_of(num_hidden_layers=layers).to(device), []
        score(model, batch[:1])
        model.model.norm.register_forward_hook(lambda *_, passes=passes: passes.append(1))
        found.append(waits_of(lambda model=model: backward(model, batch, policy_loss, 40)))
    assert found[0] == found[1]
    assert_at_most(most * len(passes), found[1])


def test_flexattentions_blocks(device):
    assert not waits_of(lambda: flex.blocks_of(tree_of(DEEP, 100)[0], device))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_waits_only_for_its_checks(name, device):
    found = []
    for groups in (2, 8):
        batch = episodes(0, groups, size=2).to(device)
        values = batch.tokens.log_probs.clone().requires_grad_()
        found.append(waits_of(lambda: LOSSES[name][0](Scores(values, entropy=values), batch).loss.backward()))  # noqa: B023
    assert found[0] == found[1]
    assert_at_most(8, found[1])


def test_advantages(device):
    batch = episodes(0).to(device)
    values = batch.tokens.log_probs
    assert not waits_of(lambda: gae(values, values, batch.offsets, 0.9, 0.9, mask=batch.tokens.mask))
    assert_at_most(5, waits_of(lambda: group_advantages(batch)))


@pytest.mark.parametrize(
    ("family", "settings", "most"),
    [("llama", {}, 2), ("qwen3_5_text", {}, 2), ("llama", {"top_k": 5, "record_support": True}, 3)],
)
def test_a_decoding_step(family, settings, most, device):
    def run(tokens):
        policy = policy_of(model, endless(max_new_tokens=tokens, **settings))
        return waits_of(lambda: replies(policy, [SHORT, SHORT, [3, 4], [5]]))

    model = model_of(family).to(device)
    _, short, long = map(run, (1, 3, 5))
    assert_at_most(2 * most, {place: count - short.get(place, 0) for place, count in long.items()})


def test_a_decoding_step_never_calls_sdpa(device, monkeypatch):
    """SDPA may choose cuDNN, which plans anew for each length of the keys."""
    model = model_of().to(device)
    replies(policy_of(model), [[3]])
    monkeypatch.setattr(F, "scaled_dot_product_attention", None)
    assert len(replies(policy_of(model), [[3], [4]])[0].ids) == 5


def test_a_draw_from_a_storage(device, monkeypatch):
    monkeypatch.setattr(devices, "tensors_on", devices.in_one_copy)  # as for CUDA
    buffer = ReplayBuffer(LazyTensorStorage(30, device=device))
    buffer.extend(rich(0))
    assert not waits_of(lambda: buffer.sample(8))


def test_a_device_without_float64(device, monkeypatch):
    """As MPS is."""
    monkeypatch.setattr(torch.simulated, "has_float64", False)
    batch, model = rollouts(model_of()), model_of().to(device)
    torch.testing.assert_close(
        score(model, batch).log_probs, plain_scores(model_of(), batch)[0], atol=1e-4, rtol=0
    )
    assert backward(model, batch.to(device), policy_loss)["ratio"] > 0
    assert len(replies(policy_of(model), [SHORT])[0].ids) == 5


def test_a_batch_on_the_host_is_cut_under_a_group_that_reduces_only_on_the_device():
    """With no backend named, a GPU job gets NCCL alone, and ``get_backend`` says "undefined"."""
    dist.Backend.register_backend(
        "there", fake_pg._create_fake_pg, extended_api=True, devices=[simulated.NAME]
    )
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        assert sum(map(len, episodes(0).micro_batches(20))) == len(episodes(0))
    finally:
        dist.destroy_process_group()
