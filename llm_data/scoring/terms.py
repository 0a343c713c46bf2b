"""The library's losses that a user's loss consists of, as ``backward`` takes them: whole or by piece."""

import warnings
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace

import torch
from torch import Tensor

from llm_data.kernels.devices import upload
from llm_data.kernels.ragged import offsets_of, positions, row_index
from llm_data.record.micro_batches import with_totals
from llm_data.scoring.errors import SplitRowsError, TemperatureError
from llm_data.scoring.loss import Loss
from llm_data.scoring.pending import Term
from llm_data.scoring.scores import Scores

Values = dict[str, Tensor]
"""Scores, or their gradients, by name."""


class Terms:
    """Losses on one batch, which is refused now if any of them would refuse it later.

    Args:
        names: The scores with one value a token that there will be.

    Attributes:
        idle: [B] The rows that no term reads, if there are any.
        at_temperature_1: Whether the rows must be scored as ``without_log_probs`` gives them.
    """

    def __init__(self, terms: Sequence[Term], names: Sequence[str]) -> None:
        self.terms, self.names = list(terms), names
        refusals = [self._refusal(term) for term in terms]
        self.at_temperature_1 = all(isinstance(refusal, TemperatureError) for refusal in refusals)
        if self.at_temperature_1:
            self.terms = [replace(term, batch=term.batch.without_log_probs()) for term in terms]
            refusals = [self._refusal(term) for term in self.terms]
        for refusal in refusals:
            if refusal:
                raise refusal
        idle = torch.stack([term.ignored() for term in self.terms]).all(0)
        self.idle = idle if idle.any() else None
        # A tensor or a list among the arguments lines up with the whole batch.
        given = (x for term in terms for x in (*term.args, *term.kwargs.values()) if not isinstance(x, str))
        self.has_shares = not any(isinstance(x, Sized) and getattr(x, "ndim", 1) for x in given)
        if len(idle):  # so that a part of the rows, or all but the idle ones, keeps the whole's denominators
            self.terms = [replace(term, batch=with_totals(term.batch, (0, 1), None)) for term in self.terms]
        if self.idle is not None:
            busy = ~self.terms[0].batch.per_token(idle)
            self.terms = [replace(term, batch=term.batch.with_mask(busy)) for term in self.terms]

    def __call__(self, scores: Scores) -> list[Loss]:
        return [term(scores) for term in self.terms]

    def share(self, known: Values, rows: Tensor, indices: Mapping[str, Tensor]) -> Values | None:
        """The gradient of each score at its ``indices``, which lie in ``rows``, whose scores are ``known``.

        None if these rows have no share of their own, as when the rest of their pair is in a later piece.
        """
        batch = self.terms[0].batch
        rows = upload(rows.sort().values, batch.offsets.device)
        spans = offsets_of(batch.lengths[rows])
        total = int(spans[-1])
        tokens = batch.offsets[rows][row_index(spans, total)] + positions(spans, total)
        values = {name: known[name][tokens] for name in self.names}
        leaves = {name: values[name].requires_grad_() for name in indices if name in values}
        try:
            losses = [replace(term, batch=term.batch[rows])(Scores(**values)).loss for term in self.terms]
        except SplitRowsError:
            return None
        gradients = torch.autograd.grad(losses, list(leaves.values()), materialize_grads=True)
        return {
            name: gradient[torch.searchsorted(tokens, indices[name])]
            for name, gradient in zip(leaves, gradients, strict=True)
        }

    def _refusal(self, term: Term) -> ValueError | None:
        """Try the term on scores of 0."""
        zeros = torch.zeros_like(term.batch.tokens.log_probs)
        try:
            with warnings.catch_warnings(action="ignore"):
                term(Scores(**dict.fromkeys(self.names, zeros)))
        except ValueError as error:
            return error
        return None
