"""The tokens of a batch that get a score, and the checks on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_data.kernels.devices import upload
from llm_data.kernels.ragged import longest
from llm_data.record.parts import renormalised
from llm_data.record.refusals import refuse_rows, refuse_tokens
from llm_data.record.trajectories import Trajectories
from llm_data.scoring.lists import IdLists


@dataclass(frozen=True, slots=True)
class Targets:
    """A batch's M masked tokens in order. All but ``ids`` and ``offsets``, the batch's own, are [M]."""

    ids: Tensor
    offsets: Tensor
    index: Tensor
    row: Tensor
    position: Tensor
    temperature: Tensor
    support: IdLists | None = None
    """The sets that top-k or top-p kept, if any token has one."""

    def refuse(self, bad: Tensor, problem: str) -> None:
        """Raise if any of ``bad``, [M], is true, naming the row and the token."""
        if bad.any():
            refuse_tokens(self.spread(bad), self.offsets, problem)

    def spread(self, values: Tensor) -> Tensor:
        """From [M] to [T], with 0 off the mask."""
        return values.new_zeros(len(self.ids)).index_copy(0, upload(self.index, values.device), values)


def targets_of(batch: Trajectories, vocab_size: int) -> Targets:
    """Find the masked tokens, on the CPU, and refuse those that cannot be scored."""
    ids, offsets, rows = batch.tokens.ids.cpu(), batch.offsets.cpu(), batch.rows
    index = batch.tokens.mask.cpu().nonzero()[:, 0]
    row = torch.searchsorted(offsets, index, right=True) - 1
    position, temperature = index - offsets[row], rows.log_prob_temperature.cpu()
    temperature = temperature.masked_fill(temperature.isnan(), 1)  # NaN means unknown
    scored = row.bincount(minlength=len(batch)) > 0
    refuse_rows(
        row[position == 0].bincount() > 0,
        "its first token is masked true, but nothing comes before it to predict it from.",
    )
    refuse_rows(
        scored & ~(temperature > 0), "its log_prob_temperature is not positive (a greedy row's is 1)."
    )
    if len(ids) and (largest := ids.max()) >= vocab_size:
        problem = f"it has id {largest}, but the model has {vocab_size} ids. Is this its tokenizer?"
        refuse_tokens(ids == largest, offsets, problem)
    support = None if batch.optional is None else IdLists.of(batch.columns(), "support", index)
    targets = Targets(ids, offsets, index, row, position, temperature[row], support)
    if support is not None:
        refuse_bad_lists(support, targets, vocab_size, "its kept set")
        lacking = (support.sizes > 0) & ~support.any(support.ids == ids[index][support.owners])
        targets.refuse(
            lacking, "its kept set lacks its own id, so it cannot have been sampled from that set."
        )
        scored = row[support.sizes == 0].bincount(minlength=len(batch)) > 0
    refuse_rows(
        scored & renormalised(rows).cpu(),
        "its log-probs reflect top-k or top-p, and a ratio between those and a full softmax would be wrong. "
        "Sample with record_support=True, or record full log-probs; or set rows.log_prob_top_k to 0 and "
        "rows.log_prob_top_p to 1, and replace tokens.log_probs with the scores.",
    )
    return targets


def refuse_bad_lists(lists: IdLists, targets: Targets, vocab_size: int, name: str) -> None:
    problem = f"{name} has an id past the model's {vocab_size}. Is this its tokenizer?"
    targets.refuse(lists.any(lists.ids >= vocab_size), problem)
    targets.refuse(lists.repeats(), f"{name} holds an id twice.")


def refuse_past(positions: int | None, lengths: Tensor) -> None:
    """Refuse a row that would run off the model's table of positions, which on a GPU is fatal."""
    if positions is not None and (most := longest(lengths)) > positions:
        refuse_rows(lengths == most, f"it needs {most} positions, but the model has {positions}.")
