"""The chunked heads against full logits, and their memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from llm_data import Trajectories, score
from llm_data.models.logits import LogitTransform
from llm_data.scoring import head
from llm_data.scoring.head import Choices, FrozenLinear, LinearKL, chunked_head, linear_head
from tests.llm_data.scoring.models import tiny_model


def through_chunks(hidden, weight, bias, choices, transform):
    return chunked_head(lambda part: transform(part @ weight.T + bias), hidden, choices, len(weight))


@pytest.mark.parametrize("run", [linear_head, through_chunks])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5), LogitTransform(2.0, 3.0)])
@pytest.mark.parametrize("entropy", [False, True])
def test_values_and_gradients_over_many_chunks(run, transform, entropy, monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 512)
    torch.manual_seed(0)
    given = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((21, 8), (900, 8), 900)
    ]
    hidden, weight, bias = given
    ids = torch.tensor([0, 255, 256, 899, *range(10, 860, 50)])
    choices = Choices(ids, torch.linspace(0.5, 2, 21), entropy)
    full = torch.distributions.Categorical(
        logits=transform(hidden @ weight.T + bias) / choices.temperature[:, None]
    )
    expected = torch.stack([full.log_prob(ids), full.entropy() * entropy], 1)
    got, weights = run(*given, choices, transform), torch.randn_like(expected)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, given, weights)) for x in (got, expected)))


@pytest.mark.parametrize("transform", [LogitTransform(0.5), LogitTransform(2.0, 3.0)])
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_kl_over_chunks_that_are_kept_and_recomputed(transform, entropy, reverse, monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 512)
    monkeypatch.setattr(head, "_KEPT", 12_000)
    torch.manual_seed(0)
    given = [torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (21, 900)]
    states, weight = (torch.randn(rows, 12, dtype=torch.float64) for rows in (21, 920))
    teacher = FrozenLinear(weight, None, LogitTransform(1.5, 6.0))
    choices = Choices(torch.randint(900, (21,)), torch.linspace(0.5, 2, 21), entropy)
    ours, theirs = (
        torch.distributions.Categorical(logits=logits[:, :900] / choices.temperature[:, None])
        for logits in (transform(given[0] @ given[1].T), teacher(states))
    )
    kl = torch.distributions.kl_divergence(*((ours, theirs) if reverse else (theirs, ours)))
    expected = torch.stack([ours.log_prob(choices.ids), ours.entropy() * entropy, kl], 1)
    got = linear_head(*given, None, choices, transform, LinearKL(teacher, states, reverse))
    weights = torch.randn_like(expected)
    wanted = expected, *torch.autograd.grad(expected, given, weights)
    for _ in range(2):  # backward leaves what was kept as it is
        torch.testing.assert_close(
            (got, *torch.autograd.grad(got, given, weights, retain_graph=True)), wanted
        )


def test_a_head_with_no_bias_over_many_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 512)
    torch.manual_seed(0)
    given = [torch.randn(rows, 8, dtype=torch.float64, requires_grad=True) for rows in (21, 900)]
    ids = torch.randint(900, (21,))
    expected = -torch.nn.functional.cross_entropy(given[0] @ given[1].T, ids, reduction="none")
    got = linear_head(*given, None, Choices(ids, torch.ones(21), False), LogitTransform())[:, 0]
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sum(), given)) for x in (got, expected)))


@pytest.mark.parametrize("run", [linear_head, through_chunks])
def test_words_that_are_ruled_out_and_huge_logits_leave_everything_finite(run, monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 512)
    hidden, weight = torch.ones(2, 4, requires_grad=True), torch.zeros(600, 4, requires_grad=True)
    bias = torch.cat([torch.full((596,), -torch.inf), torch.full((4,), 500.0)])
    result = run(
        hidden, weight, bias, Choices(torch.tensor([596, 599]), torch.ones(2), True), LogitTransform()
    )
    torch.testing.assert_close(result, torch.tensor([[-1.0, 1.0]] * 2) * torch.tensor(4.0).log())
    result.sum().backward()
    assert weight.grad.isfinite().all()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_memory_follows_the_chunk_and_not_length_times_vocabulary():
    words = 20_000
    model, held = tiny_model(vocab_size=words, num_hidden_layers=1), {}
    for length in (256, 2048):
        batch, saved = Trajectories.from_lists([list(range(length))], [[i > 0 for i in range(length)]]), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x, s=saved: s.append(x) or x, lambda x: x)
        with LargestTensor() as largest, hooks:
            score(model, batch, entropy=True).log_probs.sum().backward()
        assert largest.size <= 2**20
        held[length] = sum(x.numel() for x in saved)
    assert (held[2048] - held[256]) / (2048 - 256) < words / 10
