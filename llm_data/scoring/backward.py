"""``backward``: forward and backward for a batch of any size, under any loss."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from math import nan
from typing import Any

import torch
from torch import Tensor, nn

from llm_data.arguments import require_call
from llm_data.models.parts import ModelParts
from llm_data.record.micro_batches import require_budget, with_totals
from llm_data.record.trajectories import Trajectories, require_batch
from llm_data.scoring.divergence import Divergence
from llm_data.scoring.frozen import Frozen, as_frozen, require_models
from llm_data.scoring.gradient import Gradient
from llm_data.scoring.loss import Loss, mean_metrics
from llm_data.scoring.passes import Passes, Wanted
from llm_data.scoring.pending import PendingLoss, PendingScores, Source
from llm_data.scoring.ranks import Ranks
from llm_data.scoring.scores import Scores, scores_from
from llm_data.scoring.teachers import Distillation, Prompts, require_prompts
from llm_data.scoring.terms import Terms, Values
from llm_data.scoring.walk import NO_ROWS, Walk, backpropagate

LossFunction = Callable[[Scores, Trajectories], Loss | Tensor | Sequence[Loss | Tensor]]

_ROW = "rows.extra.row_before_sharding"


def backward(
    model: nn.Module,
    batch: Trajectories,
    loss: LossFunction,
    max_tokens: int = 4096,
    *,
    entropy: bool = False,
    hidden: bool = False,
    reference: Frozen | None = None,
    router_loss: bool = False,
    dropout: bool = False,
    processor: Any = None,
    routes: bool = True,
    teacher: Frozen | None = None,
    divergence: Divergence | None = None,
    teacher_prompts: Prompts | None = None,
    tokenizers: Sequence[Any] | None = None,
    shard: tuple[int, int] | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, float]:
    """Add the gradient of ``loss(score(model, batch), batch)`` to the parameters, within a budget of memory.

    A tree or a row over the budget runs in pieces, and a long prompt is still computed for all its replies at
    once. Rows that the library's losses ignore are not run. Under ``torch.distributed`` every
    rank must call this, and DDP or FSDP2 reduces the gradients once.

    Args:
        model: As in ``score``.
        batch: The rows. Under ``torch.distributed``, this rank's own, unless ``shard`` is given.
        loss: A function of the scores and the batch, such as ``policy_loss``. It is called once, and
            returns a ``Loss``, a scalar tensor, or a list of those to add up.
        max_tokens: The most tokens whose activations are held at once, each shared prefix counting once.
        entropy: As in ``score``.
        hidden: As in ``score``.
        reference: As in ``score``.
        router_loss: As in ``score``.
        dropout: As in ``score``.
        processor: As in ``score``.
        routes: As in ``score``.
        teacher: As in ``score``.
        divergence: As in ``score``.
        teacher_prompts: As in ``score``.
        tokenizers: As in ``score``.
        shard: As in ``Trajectories.micro_batches``.
        process_group: As in ``Trajectories.micro_batches``.

    Returns:
        What ``mean_metrics`` gives: this rank's loss, and the metrics' means over the rows that were run.
    """
    require_models(model, reference, teacher)
    require_call("loss", loss, "scores", "batch")
    require_budget(max_tokens)
    if not torch.is_grad_enabled() or (not any(p.requires_grad for p in model.parameters()) and not hidden):
        raise RuntimeError("backward needs gradients to be on, and a model with a parameter that trains")
    # NCCL reduces on the current device, which a job that only passes DDP its device_ids has left at 0.
    on_own_device = torch.cuda.device_of(next(model.parameters(), torch.empty(0)))
    with on_own_device:
        batch, teacher_prompts = _own_share(batch, teacher_prompts, shard, process_group)
    wanted = Wanted(entropy, hidden, router_loss, dropout, routes, processor)
    distillation = Distillation(_past_ddp(teacher), divergence, teacher_prompts, tokenizers)
    ranks, budget = Ranks(model, process_group), int(min(max_tokens, 2**62))
    with (
        on_own_device,
        _Call(model, batch.copy(), ranks, budget, wanted, _past_ddp(reference), distillation) as call,
    ):
        source = Source(batch, call.forward)
        # A compiled function cannot wait for the model in the middle of its graph.
        scores = source.read() if hasattr(loss, "_torchdynamo_orig_callable") else PendingScores.of(source)
        losses = _listed(loss(scores, batch))
        terms = [x.term for x in losses if isinstance(x, PendingLoss) and x.term is not None]
        if source.scores is None and len(terms) == len(losses):
            known = Terms(terms, call.token_scores)
            losses = [*known(call.forward(known))]
        else:
            source.read()  # even a rank whose loss is a constant must keep in step
        call.back(torch.stack([x.loss if isinstance(x, Loss) else x.sum() for x in losses]).sum())
    return _metrics(losses)


class _Call(ExitStack):
    """The model's side of one call of ``backward``."""

    def __init__(
        self,
        model: nn.Module,
        batch: Trajectories,
        ranks: Ranks,
        budget: int,
        wanted: Wanted,
        reference: Frozen | None,
        distillation: Distillation,
    ) -> None:
        super().__init__()
        self.model, self.batch, self.ranks, self.budget, self.wanted = model, batch, ranks, budget, wanted
        self.reference, self.distillation = reference, distillation
        present = {
            "entropy": wanted.entropy,
            "ref_log_probs": reference is not None,
            "divergence": distillation.wanted,
        }
        self.token_scores = ["log_probs", *(name for name, asked in present.items() if asked)]
        self._parts = ModelParts(ranks.inner)
        device = self._parts.device.type
        self._autocast = torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        )
        self._gradient: Gradient | None = None
        self._reduced_later = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, terms: Terms | None = None) -> Scores:
        """The scores. A loss may ask for them in any mode of its own, so that of the call is set again."""
        batch = self.batch.without_log_probs() if terms and terms.at_temperature_1 else self.batch
        with torch.enable_grad(), self._autocast:
            values = self._values(batch, terms) | {"temperature": batch.rows.log_prob_temperature}
            return scores_from(values, len(batch.tokens.ids))

    def _values(self, batch: Trajectories, terms: Terms | None) -> Values:
        idle = terms.idle if terms else None
        passes = Passes(self._parts, batch, self.wanted, idle)
        visits = passes.plan(self.budget)
        if not visits and idle is not None and not self.ranks.reduces:
            return dict.fromkeys(self.token_scores, torch.zeros_like(batch.tokens.log_probs))
        passes.teacher, known = self.distillation.teacher_for(passes, batch, self._in_pieces, idle), {}
        if self.reference is not None:
            with as_frozen(self._parts, self.reference) as frozen:
                reading = Passes(frozen, batch, Wanted(processor=self.wanted.processor), idle)
                known["ref_log_probs"] = self._in_pieces(reading)["log_probs"]
        if self.ranks.highest(len(visits)) > 1:
            self._reduced_later = self.ranks.reduces
            self.enter_context(self.ranks.not_reducing())
        elif self.ranks.reduces:
            passes.parts = ModelParts(self.model)
        share = terms.share if terms and terms.has_shares else None
        self._gradient = Gradient(Walk(passes, self.ranks), visits or [("leaf", NO_ROWS)], known, share)
        return self._gradient.down()

    def _in_pieces(self, reading: Passes) -> Values:
        return Walk(reading, Ranks(reading.parts.model, self.ranks.group)).scores(reading.plan(self.budget))

    def back(self, loss: Tensor) -> None:
        if self._gradient is None:
            # The gradient is 0, and not absent, so that an optimizer takes the step that it would have taken.
            for parameter in self.model.parameters():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            return
        if not loss.requires_grad and len(self.batch):
            raise ValueError("loss returned a value with no gradient. Is it detached, or made from .item()?")
        self._gradient.back(loss)
        walk = self._gradient.walk
        walk.finish()
        self.close()
        if self._reduced_later:
            # A pass of one token goes through the wrapper, which reduces all that is there.
            walk.passes.parts = ModelParts(self.model)
            backpropagate(walk.passes.run(NO_ROWS), {})


def _listed(result: Any) -> list[Loss | Tensor]:
    losses = list(result) if isinstance(result, list | tuple) else [result]
    for part in losses or [result]:
        if not (isinstance(part, Loss) or (isinstance(part, Tensor) and part.numel() == 1)):
            got = f"shape {list(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"loss must return a Loss, a scalar tensor, or a list of those, not {got}")
    return losses


def _metrics(losses: list[Loss | Tensor]) -> dict[str, float]:
    """Every metric is there, as NaN if no row ran."""
    own = [x for x in losses if isinstance(x, Loss)]
    metrics = mean_metrics(own) if own else {"loss": 0.0}
    metrics["loss"] += sum(x.item() for x in losses if isinstance(x, Tensor))
    return metrics | {name: nan for x in own for name in x.metrics if name not in metrics}


def _past_ddp(frozen: Frozen | None) -> Frozen | None:
    return Ranks(frozen, None).inner if isinstance(frozen, nn.Module) else frozen


def _own_share(
    batch: Trajectories, prompts: Prompts | None, shard: tuple[int, int] | None, group: Any
) -> tuple[Trajectories, Prompts | None]:
    """This rank's rows, with the denominators of all the ranks', and the teacher's prompts for them."""
    require_prompts(prompts, require_batch(batch))
    if shard is None:
        on_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        return with_totals(batch, None, group) if on_ranks else batch, prompts
    numbered = batch.from_columns(
        batch.columns() | {_ROW: torch.arange(len(batch), device=batch.offsets.device)}
    )
    own = (numbered.micro_batches(len(batch.tokens.ids) + 1, shard=shard) or [numbered])[0].columns()
    rows = own.pop(_ROW).tolist()
    return batch.from_columns(own), None if prompts is None else [prompts[row] for row in rows]
