"""From hidden states to chosen log-probs, without ever holding tokens x vocabulary logits.

Every function here gives [n, 2]: each token's log-prob and the entropy that it was drawn with. The entropy
is 0 unless it was asked for. A divergence is a third column.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from llm_data.kernels.devices import upload
from llm_data.models.logits import LogitTransform
from llm_data.precision import matmul_dtype, widened
from llm_data.scoring.lists import IdLists

# Logits in a chunk. A CPU is fastest when they stay in its cache, and a GPU when launches are few.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**26
# Keeping chunks saves backward a product. As many logits as the weight has entries are kept, up to this,
# and all of them where that takes half as many.
_KEPT = 2**25
# Log-probs are clamped here within an entropy, so that an id ruled out adds 0 and not NaN.
FLOOR = -1e4
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True, slots=True)
class Choices:
    """The n tokens to score, and whether their entropy is wanted too."""

    ids: Tensor
    temperature: Tensor
    entropy: bool
    support: IdLists | None = None
    """On the CPU, the ids that each token's softmax is over. An empty list is the whole vocabulary."""

    def __getitem__(self, index: Tensor) -> "Choices":
        support = None if self.support is None else self.support[index]
        return Choices(self.ids[index], self.temperature[index], self.entropy, support)

    def part(self, start: int, stop: int, device: torch.device) -> "Choices":
        ids, temperature = (upload(x[start:stop], device) for x in (self.ids, self.temperature))
        return Choices(ids, temperature, self.entropy, self.support and self.support.part(start, stop))


def chosen_scores(logits: Tensor, choices: Choices) -> Tensor:
    """Score from whole [n, V] logits."""
    logits = logits / choices.temperature[:, None]
    if (support := choices.support) is not None:
        dropped = upload(support.sizes > 0, logits.device)[:, None].repeat(1, logits.shape[1])
        dropped.view(-1).index_fill_(
            0, upload(support.owners * logits.shape[1] + support.ids, logits.device), False
        )
        logits = logits.masked_fill(dropped, -torch.inf)
    log_probs = logits.log_softmax(-1)
    picked = log_probs.gather(1, choices.ids[:, None])[:, 0]
    if not choices.entropy:
        return torch.stack([picked, torch.zeros_like(picked)], 1)
    return torch.stack([picked, -(log_probs.exp() * log_probs.clamp(min=FLOOR)).sum(-1)], 1)


def chunk_tokens(inputs: Tensor, vocab_size: int) -> int:
    """How many tokens a head gets at once: many, as each chunk adds a whole gradient to its weight."""
    return max(1, (16 * _CPU_CHUNK if inputs.is_cpu else _GPU_CHUNK) // vocab_size)


def block_tokens(logits: Tensor) -> int:
    """How many tokens of a chunk go through a softmax at once."""
    return max(1, (_CPU_CHUNK // 2 if logits.is_cpu else _GPU_CHUNK // 4) // logits.shape[1])


def chunked_head(
    head: Callable[[Tensor], Tensor], inputs: Tensor, choices: Choices, vocab_size: int
) -> Tensor:
    """Score through any ``head`` from a part of ``inputs`` to logits, recomputing each chunk in backward."""

    def run(part: Tensor, start: int) -> Tensor:
        logits = widened(head(part))
        return chosen_scores(logits, choices.part(start, start + len(part), logits.device))

    size = chunk_tokens(inputs, vocab_size)
    parts = enumerate(inputs.split(size))
    return torch.cat([checkpoint(run, part, i * size, use_reentrant=False) for i, part in parts])


@dataclass(frozen=True, slots=True)
class FrozenLinear:
    """A teacher's linear head."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform

    def __call__(self, states: Tensor) -> Tensor:
        return self.transform(F.linear(states.to(self.weight.dtype), self.weight, self.bias))


class LinearKL(NamedTuple):
    """A KL divergence to take along with the scores. Neither head may rule an id out by its bias."""

    head: FrozenLinear
    states: Tensor
    reverse: bool


def linear_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    choices: Choices,
    transform: LogitTransform,
    kl: LinearKL | None = None,
) -> Tensor:
    """Score through a linear head. Chunks run over the vocabulary, so a pass reads each weight once."""
    hidden = hidden.to(matmul_dtype(weight))
    few = len(hidden) * len(weight) <= _KEPT // 2
    kept = min(_KEPT, _KEPT if few else max(weight.numel(), _CPU_CHUNK)) if torch.is_grad_enabled() else 0
    if kl is not None:
        kl = kl._replace(states=kl.states.to(matmul_dtype(kl.head.weight)))
    chunks = _Chunks(choices.part(0, len(hidden), hidden.device), transform, kept, kl, hidden)
    result: Tensor = _LinearHead.apply(hidden, weight, bias, chunks)  # type: ignore[no-untyped-call]
    return result


class _Chunks:
    """The logits of a linear head, a range of ids at a time, in base 2 because exp2 is the faster."""

    def __init__(
        self, choices: Choices, transform: LogitTransform, kept: int, kl: LinearKL | None, like: Tensor
    ) -> None:
        self.choices, self.transform, self.kept, self.kl = choices, transform, kept, kl
        self.factor = _LOG2_E / choices.temperature[:, None].to(
            torch.promote_types(like.dtype, torch.float32)
        )
        """[n, 1] From the model's logits to ours."""

    def ranges(self, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each range of ids, with each token's column in it and whether its id is there: [n, 1] both."""
        ids = self.choices.ids[:, None]
        width = max(256, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // max(len(ids), 1) // 128 * 128)
        home, column = ids // width, ids % width
        for index, start in enumerate(range(0, len(weight), width)):
            inside = home == index
            yield slice(start, min(start + width, len(weight))), column * inside, inside

    def scratch(self, hidden: Tensor) -> list[Tensor]:
        """Room for each head's product. A pass reuses it, since fresh memory costs a CPU page faults."""
        return [x.new_empty(0) for x in ([hidden] if self.kl is None else [hidden, self.kl.states])]

    def logits(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: slice, out: list[Tensor]
    ) -> list[Tensor]:
        """The model's logits, and then the teacher's if there is one."""
        logits = [
            self._logits(hidden, weight[ids], None if bias is None else bias[ids], self.transform, out[0])
        ]
        if self.kl is not None:
            head, states, _ = self.kl
            logits.append(self._logits(states, head.weight[ids], None, head.transform, out[1]))
        return logits

    def _logits(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, out: Tensor
    ) -> Tensor:
        weight = weight.to(hidden.dtype).T
        out.resize_(len(hidden), weight.shape[1])
        if bias is None:
            logits = widened(torch.mm(hidden, weight, out=out))
        else:
            logits = widened(torch.addmm(bias.to(hidden.dtype), hidden, weight, out=out))
        if transform.cap is None:
            return logits.mul_(self.factor * transform.scale)
        return logits.mul_(transform.scale / transform.cap).tanh_().mul_(self.factor * transform.cap)

    def through_transform(self, grad: Tensor, logits: Tensor) -> Tensor:
        """Multiply ``grad`` by the slope of the soft cap."""
        if self.transform.cap is None:
            return grad
        return grad.addcmul_(grad, (logits / (self.factor * self.transform.cap)).square_(), value=-1)


class _Softmax:
    """A softmax that is updated chunk by chunk. Each field but ``top`` is a sum over 2 ** (logit - top)."""

    def __init__(self, like: Tensor) -> None:
        self.total = self.below_top = self.gap = torch.zeros_like(like)
        self.top = torch.full_like(like, torch.finfo(like.dtype).min / 2)
        self._spare = like.new_empty(0)

    def add(self, logits: Tensor, keep: bool, entropy: bool, gap: Tensor | None) -> None:
        """Overwrites ``gap``, and the logits unless they are to be kept."""
        old_top, self.top = self.top, torch.maximum(self.top, logits.amax(1, keepdim=True))
        logits = torch.sub(logits, self.top, out=self._spare.resize_(logits.shape) if keep else logits)
        shrink = torch.exp2(old_top - self.top)
        odds = logits.exp2() if entropy else logits.exp2_()
        if entropy:
            added = logits.clamp_(min=FLOOR).mul_(odds).sum(1, keepdim=True)
            self.below_top = shrink * (self.below_top + self.total * (old_top - self.top)) + added
        if gap is not None:
            self.gap = self.gap * shrink + gap.mul_(odds).sum(1, keepdim=True)
        self.total = self.total * shrink + odds.sum(1, keepdim=True)


class _LinearHead(torch.autograd.Function):
    """A *gap* is the model's logit less the teacher's. A KL is its mean, less the gap in log-sum-exps."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: _Chunks) -> Tensor:
        chosen, kl, scratch, kept = torch.zeros_like(chunks.factor), chunks.kl, chunks.scratch(hidden), []
        ours = _Softmax(chosen)
        theirs = ours if kl is None else _Softmax(chosen)
        for ids, column, inside in chunks.ranges(weight):
            keep = len(hidden) * ids.stop <= chunks.kept
            logits = chunks.logits(hidden, weight, bias, ids, chunks.scratch(hidden) if keep else scratch)
            kept += logits if keep else []
            chosen = torch.where(inside, logits[0].gather(1, column), chosen)
            gap = None if kl is None else logits[0] - logits[1]
            ours.add(logits[0], keep, chunks.choices.entropy, gap if kl and kl.reverse else None)
            if kl is not None:
                theirs.add(logits[1], keep, False, None if kl.reverse else gap)
        log_total, below_top = ours.total.log2(), ours.below_top / ours.total
        columns = [
            chosen - ours.top - log_total,
            log_total - below_top if chunks.choices.entropy else below_top,
        ]
        ctx.chunks, ctx.sums = chunks, (ours.top, ours.total, below_top)
        if kl is not None:
            gap = ours.gap / ours.total if kl.reverse else theirs.gap / theirs.total
            divergence = gap - (ours.top - theirs.top) - (ours.total / theirs.total).log2()
            columns.append(divergence if kl.reverse else -divergence)
            ctx.their_sums = theirs.top, theirs.total, gap
        ctx.save_for_backward(hidden, weight, bias, *kept)
        return torch.cat(columns, 1) / _LOG2_E

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, *kept), (top, total, below_top) = ctx.saved_tensors, ctx.sums
        chunks: _Chunks = ctx.chunks
        grad = grad * chunks.factor * (chunks.transform.scale / _LOG2_E)
        chosen_grad, entropy_grad, kl_grad, kl = grad[:, :1], grad[:, 1:2] / _LOG2_E, grad[:, 2:], chunks.kl
        hidden_grad, scratch, spare = (
            widened(torch.zeros_like(hidden)),
            chunks.scratch(hidden),
            top.new_empty(0),
        )
        weight_grad = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for ids, column, inside in chunks.ranges(weight):
            reread = bool(kept) or chunks.transform.cap is not None or kl is not None
            logits = kept[: len(scratch)] or chunks.logits(hidden, weight, bias, ids, scratch)
            del kept[: len(scratch)]
            part = torch.sub(logits[0], top, out=spare.resize_(logits[0].shape) if reread else logits[0])
            pull = chosen_grad  # a logit's gradient is -p * pull, and more for the chosen id
            if chunks.choices.entropy:  # a logit moves the entropy by -p * (log p + entropy)
                pull = torch.addcmul(pull, part.clamp(min=FLOOR).sub_(below_top), entropy_grad)
            if kl is not None:  # it moves the reverse KL by p * (gap - its mean), and the forward by p - q
                their_top, their_total, gap = ctx.their_sums
                moved = (logits[0] - logits[1]).sub_(gap).mul_(kl_grad / -_LOG2_E) if kl.reverse else -kl_grad
                pull = moved.add_(pull) if kl.reverse else pull + moved
            part.exp2_().mul_(pull / -total).scatter_add_(1, column, chosen_grad * inside)
            if kl is not None and not kl.reverse:
                part.addcmul_((logits[1] - their_top).exp2_(), kl_grad / -their_total)
            part = chunks.through_transform(part, logits[0]).to(hidden.dtype)
            hidden_grad += part @ weight[ids].to(hidden.dtype)
            if weight_grad is not None and weight.dtype == hidden.dtype:
                torch.mm(part.T, hidden, out=weight_grad[ids])
            elif weight_grad is not None:
                weight_grad[ids] = part.T @ hidden
            if bias_grad is not None:
                bias_grad[ids] = part.sum(0)
        return hidden_grad, weight_grad, bias_grad, None
