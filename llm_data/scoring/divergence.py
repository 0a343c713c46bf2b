"""The divergence between a student's and a teacher's distribution for each token, a chunk at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from llm_data.kernels.devices import upload
from llm_data.precision import widened
from llm_data.scoring.head import (
    FLOOR,
    Choices,
    FrozenLinear,
    LinearKL,
    block_tokens,
    chosen_scores,
    chunk_tokens,
)
from llm_data.scoring.lists import IdLists

Divergence = Literal["reverse_kl", "forward_kl", "jsd"]

# A list of float32 log-probs cannot tell a smaller remaining mass from none.
_LEAST_REST = torch.finfo(torch.float32).eps


@dataclass(frozen=True, slots=True)
class TeacherStates:
    """A teacher's whole distribution for n tokens, as what its head reads."""

    kind: Divergence
    head: Callable[[Tensor], Tensor]
    states: Tensor
    paths: Tensor
    """[n] Equal for tokens that the teacher reads after the same prefix."""

    def __getitem__(self, index: Tensor) -> "TeacherStates":
        return TeacherStates(
            self.kind, self.head, self.states[upload(index, self.states.device)], self.paths[index]
        )

    def logits(self, start: int, stop: int) -> Tensor:
        with torch.no_grad():
            return self.head(self.states[start:stop])

    def divergence(self, logits: Tensor, theirs: Tensor, choices: Choices, start: int) -> Tensor:
        """Over the ids that both heads have, since the rest of the larger is padding."""
        size, temperature = min(logits.shape[1], theirs.shape[1]), choices.temperature[:, None]
        student, teacher = ((widened(x[:, :size]) / temperature).log_softmax(-1) for x in (logits, theirs))
        return divergence(self.kind, student, teacher)


@dataclass(frozen=True, slots=True)
class TeacherTopK:
    """A teacher's recorded likeliest ids for n tokens. All other ids together are one more outcome."""

    kind: Divergence
    lists: IdLists
    paths: Tensor
    """[n] Equal for tokens with the same list."""

    def __getitem__(self, index: Tensor) -> "TeacherTopK":
        return TeacherTopK(self.kind, self.lists[index], self.paths[index])

    def logits(self, start: int, stop: int) -> Tensor:
        return torch.empty(stop - start, 0)

    def divergence(self, logits: Tensor, theirs: Tensor, choices: Choices, start: int) -> Tensor:
        """At temperature 1, which is what the recorded log-probs reflect."""
        lists, device = self.lists.part(start, start + len(logits)), logits.device
        assert lists.log_probs is not None
        teacher = lists.table(lists.log_probs, torch.full((len(logits),), -math.inf)).double()
        rest = (1 - teacher.exp().sum(1)).clamp(min=_LEAST_REST).log()
        teacher = torch.cat(
            [teacher, rest.masked_fill(lists.sizes == logits.shape[1], -math.inf)[:, None]], 1
        )

        ids = upload(lists.table(lists.ids, lists.ids[lists.offsets[:-1]]), device)
        padding = upload(torch.arange(ids.shape[1]) >= lists.sizes[:, None], device)
        # The student's rest is a sum of its own: one minus the listed mass would lose its digits.
        others = logits.scatter(1, ids, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True)
        student = torch.cat([logits.gather(1, ids).masked_fill(padding, -math.inf), others], 1)
        return divergence(self.kind, student.log_softmax(-1), upload(teacher.to(student.dtype), device))


Teacher = TeacherStates | TeacherTopK


def divergence(kind: Divergence, student: Tensor, teacher: Tensor) -> Tensor:
    """[n] In nats, from two [n, outcomes] tensors of log-probs."""
    student, teacher = student.clamp(min=FLOOR), teacher.clamp(min=FLOOR)
    if kind == "reverse_kl":
        return _kl(student, teacher)
    if kind == "forward_kl":
        return _kl(teacher, student)
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, mixture) + _kl(teacher, mixture)) / 2


def _kl(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours.exp() * (ours - theirs)).sum(-1)


def linear_kl(teacher: Teacher, weight: Tensor) -> LinearKL | None:
    """The divergence in the form that ``linear_head`` takes beside a student's ``weight``, if it can."""
    if not isinstance(teacher, TeacherStates) or not isinstance(head := teacher.head, FrozenLinear):
        return None
    covers = len(head.weight) >= len(weight) and head.weight.device == weight.device and head.bias is None
    reverse = teacher.kind == "reverse_kl"
    return LinearKL(head, teacher.states, reverse) if covers and teacher.kind != "jsd" else None


def divergence_head(
    head: Callable[[Tensor], Tensor], inputs: Tensor, choices: Choices, teacher: Teacher, vocab_size: int
) -> Tensor:
    """As ``chunked_head``, with the divergence as a third column. Backward recomputes both heads' chunks."""

    def run(part: Tensor, chunk: _Chunk) -> Tensor:
        logits = head(part)
        theirs = upload(teacher.logits(chunk.start, chunk.start + len(part)), logits.device)
        result: Tensor = _InBlocks.apply(logits, theirs, chunk)  # type: ignore[no-untyped-call]
        return result

    size = chunk_tokens(inputs, vocab_size)
    chunks = ((part, _Chunk(choices, teacher, i * size)) for i, part in enumerate(inputs.split(size)))
    return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])


@dataclass(slots=True)
class _Chunk:
    choices: Choices
    teacher: Teacher
    start: int
    scores: Tensor | None = None
    """Kept, since a recomputation is only after the logits."""

    def block(self, logits: Tensor, theirs: Tensor, offset: int) -> Tensor:
        logits, start = widened(logits), self.start + offset
        choices = self.choices.part(start, start + len(logits), logits.device)
        divergences = self.teacher.divergence(logits, theirs, choices, start)
        return torch.cat([chosen_scores(logits, choices), divergences[:, None]], 1)


class _InBlocks(torch.autograd.Function):
    """A chunk's scores, a few tokens at a time, so that only its logits and their gradient are its size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, theirs: Tensor, chunk: _Chunk) -> Tensor:
        ctx.save_for_backward(logits, theirs)
        ctx.chunk = chunk
        if chunk.scores is None:
            scores = [chunk.block(logits[at], theirs[at], at.start) for at in _blocks(logits)]
            chunk.scores = torch.cat(scores) if scores else widened(logits.new_zeros(0, 3))
        return chunk.scores.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, theirs = ctx.saved_tensors
        logits_grad = torch.empty_like(logits)
        for at in _blocks(logits):
            with torch.enable_grad():
                block = logits[at].detach().requires_grad_()
                scores = ctx.chunk.block(block, theirs[at], at.start)
            logits_grad[at] = torch.autograd.grad(scores, block, grad[at])[0]
        return logits_grad, None, None


def _blocks(logits: Tensor) -> list[slice]:
    size = block_tokens(logits)
    return [slice(start, start + size) for start in range(0, len(logits), size)]
