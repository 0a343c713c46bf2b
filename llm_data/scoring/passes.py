"""One forward pass over a batch's rows, or over a piece of them, and the scores that it gives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_data.kernels.devices import upload
from llm_data.kernels.ragged import gather_spans, offsets_of, positions, row_index
from llm_data.models import rotary
from llm_data.models.forward import Inputs, Outputs, depending_on, forward
from llm_data.models.parts import ModelParts
from llm_data.models.probe import routers_of
from llm_data.models.routers import RouterLoad, Routers
from llm_data.models.shortcuts import Shortcuts
from llm_data.record.prefixes import prefix_keys
from llm_data.record.trajectories import Trajectories
from llm_data.scoring.carry import Carry
from llm_data.scoring.divergence import Teacher
from llm_data.scoring.fallback import probed
from llm_data.scoring.head import Choices
from llm_data.scoring.images import BatchImages
from llm_data.scoring.mixer import TreeMixer
from llm_data.scoring.model_head import ModelHead
from llm_data.scoring.model_input import Layout, padded_layout, tree_layout
from llm_data.scoring.pieces import Piece, Visit, plan_rows, plan_tree
from llm_data.scoring.routes import BatchRoutes
from llm_data.scoring.targets import refuse_past, targets_of


@dataclass(frozen=True, slots=True)
class Wanted:
    """The keywords of ``score`` that concern one pass."""

    entropy: bool = False
    hidden: bool = False
    router_loss: bool = False
    dropout: bool = False
    routes: bool = False
    processor: Any = None
    states: bool = False
    """For a teacher: give only ``states``, what the head reads before each masked token."""


@dataclass(frozen=True, slots=True)
class Part:
    """What one pass gives of a score. The whole score is the sum of its passes' parts, and 0 elsewhere."""

    size: int
    """How many entries the whole score has."""
    index: Tensor
    values: Tensor

    def added_to(self, whole: Tensor | None) -> Tensor:
        if whole is None:
            return self.zeros().index_copy_(0, self.index, self.values)
        return whole.to(self.values.dtype).index_add(0, self.index, self.values)

    def zeros(self) -> Tensor:
        return self.values.new_zeros(self.size, *self.values.shape[1:])


class Passes:
    """A model and a batch, checked once and ready for any number of passes.

    Args:
        skipped: [B] Rows that no pass runs.

    Attributes:
        teacher: Set it to have the passes give a divergence.
        kept_head: Under ``Wanted.states``, the model's head once a pass has run.
    """

    def __init__(
        self, parts: ModelParts, batch: Trajectories, wanted: Wanted, skipped: Tensor | None = None
    ) -> None:
        self.parts, self.wanted, self.device = parts, wanted, batch.offsets.device
        self.teacher: Teacher | None = None
        self.kept_head: Callable[[Tensor], Tensor] | None = None
        self.capabilities = probed(parts)
        if wanted.hidden and self.capabilities.logit_transform is None:
            raise ValueError("score cannot give this model's hidden states, as it cannot replace its head")
        self.routers = _balanced_routers(parts) if wanted.router_loss else None
        columns = batch.columns()
        self.images = BatchImages.of(parts, columns, wanted.processor)
        self.routes = BatchRoutes.of(parts, columns) if wanted.routes else None
        if self.routes is None:
            columns.pop("tokens.routes", None)
        self.on_tree = self.capabilities.tree and not (self.images and self.images.vision.obstacle)
        self.targets = targets = targets_of(batch, self.capabilities.vocab_size)
        self.lengths = whole = targets.offsets.diff()
        """[B] How many tokens of each row are run."""
        if not (wanted.hidden or wanted.router_loss):
            # A row's last masked token and all after it predict nothing that is scored.
            self.lengths = torch.zeros_like(whole).scatter_reduce_(0, targets.row, targets.position, "amax")
        if self.images is not None:
            self.lengths = self.images.whole(self.lengths)
        if skipped is not None:
            self.lengths = self.lengths.masked_fill(skipped.cpu(), 0)
        refuse_past(self.capabilities.max_positions, self.lengths)
        self.rope_lengths = rotary.rope_lengths(parts.rotaries, whole)
        self.keys = prefix_keys(columns, self.rope_lengths).cpu()

    def whole(self) -> Piece:
        return Piece(np.arange(len(self.lengths)), 0, self.lengths.numpy())

    def plan(self, max_tokens: int) -> list[Visit]:
        if not (self.on_tree and self.capabilities.carries):
            return plan_rows(self.lengths, max_tokens)
        keys = gather_spans(self.keys, self.targets.offsets[:-1], self.lengths)
        return plan_tree(keys, self.lengths, max_tokens, () if self.images is None else self.images.spans)

    def run(self, piece: Piece, carry: Carry | None = None) -> dict[str, Part]:
        """The scores that the piece's tokens predict, on the batch's device."""
        targets, rows = self.targets, torch.from_numpy(piece.rows)
        lengths = torch.from_numpy(piece.stops) - piece.start
        layout, offsets = self._layout(rows, piece.start, lengths), offsets_of(lengths)
        inputs = self._inputs(piece, layout, offsets, carry)

        firsts, counts = torch.zeros(2, len(self.lengths), dtype=torch.int64)
        firsts[rows], counts[rows] = offsets[:-1], lengths
        before = targets.position - 1 - piece.start
        own = ((before >= 0) & (before < counts[targets.row])).nonzero()[:, 0]
        sources = layout.slots[firsts[targets.row[own]] + before[own]]
        if self.wanted.states:
            states = self._forward(inputs, sources, self._keep_head).values
            return {"states": Part(len(targets.index), upload(own, states.device), states)}

        index, support = targets.index[own], targets.support and targets.support[own]
        choices = Choices(targets.ids[index], targets.temperature[own], self.wanted.entropy, support)
        paths = None if self.teacher is None else self.teacher.paths[own]
        distinct, copies = _distinct(sources, choices, paths, self.capabilities.vocab_size)
        teacher = self.teacher and self.teacher[own[distinct]]
        read = functools.partial(ModelHead.scores, choices=choices[distinct], teacher=teacher)
        result, hidden, router_logits = self._forward(inputs, sources[distinct], read)

        total, index = len(targets.ids), upload(index, self.device)
        columns = result.to(self.device)[upload(copies, self.device)].unbind(1)
        found = {"log_probs": Part(total, index, columns[0])}
        if self.wanted.entropy:
            found["entropy"] = Part(total, index, columns[1])
        if self.teacher is not None:
            found["divergence"] = Part(total, index, columns[2])
        if self.wanted.hidden and hidden is not None:
            found |= self._hidden(hidden, layout.slots, rows, piece.start, offsets)
        if self.routers is not None:
            rows_through = layout.slots.bincount(minlength=layout.input_ids.numel())
            load = RouterLoad.of(router_logits, self.routers.top_k, rows_through)
            sums = depending_on(torch.stack([load.counts, load.probabilities]), result).to(self.device)
            found["router_load"] = Part(2, torch.arange(2, device=self.device), sums)
        return found

    def _layout(self, rows: Tensor, start: int, lengths: Tensor) -> Layout:
        starts = self.targets.offsets[rows] + start
        ids = gather_spans(self.targets.ids, starts, lengths)
        rope_lengths = None if self.rope_lengths is None else self.rope_lengths[rows]
        if not self.on_tree:
            return padded_layout(ids, lengths, rope_lengths)
        keys = ids if self.keys is self.targets.ids else gather_spans(self.keys, starts, lengths)
        return tree_layout(ids, lengths, rope_lengths, keys, start)

    def _inputs(self, piece: Piece, layout: Layout, spans: Tensor, carry: Carry | None) -> Inputs:
        mixer = None
        if layout.tree is not None:
            last = None if piece.exit is None else int(layout.slots[spans[piece.exit + 1] - 1])
            mixer = TreeMixer(layout.tree, carry, last)
        inputs = Inputs(
            layout.input_ids,
            position_ids=layout.position_ids,
            rope_lengths=layout.rope_lengths,
            mixer=mixer,
            dropout=self.wanted.dropout,
            routers={} if self.routers is None else self.routers.modules(self.parts),
        )
        if self.images is None and self.routes is None:
            return inputs
        count, starts = len(layout.slots), self.targets.offsets[piece.rows] + piece.start
        tokens = layout.tokens(starts[row_index(spans, count)] + positions(spans, count))
        if self.routes is not None:
            inputs = replace(inputs, routing=self.routes.routing(self.parts, tokens))
        return inputs if self.images is None else self.images.added_to(inputs, self.parts, tokens)

    def _forward(
        self, inputs: Inputs, sources: Tensor, read: Callable[[ModelHead, Tensor], Tensor]
    ) -> Outputs:
        """Its values are what ``read`` makes of the head and its input at the slots ``sources``."""

        def head(own: Callable[[Tensor], Tensor] | None, states: Tensor) -> Tensor:
            chosen = states.index_select(0, upload(sources, states.device))
            return read(ModelHead(self.parts, self.capabilities, own, inputs.dropout), chosen)

        if not self.wanted.hidden and self.routers is None:
            tail = () if inputs.mixer is None or inputs.routing else self.capabilities.tail
            inputs = replace(inputs, shortcuts=Shortcuts.of(self.parts, tail, sources, inputs.ids.numel()))
        if self.capabilities.logit_transform is not None:
            return forward(self.parts, inputs, head)
        outputs = forward(self.parts, inputs)
        return outputs._replace(values=head(None, outputs.values))

    def _keep_head(self, head: ModelHead, states: Tensor) -> Tensor:
        self.kept_head = self.kept_head or head.for_later()
        return states

    def _hidden(
        self, states: Tensor, slots: Tensor, rows: Tensor, start: int, spans: Tensor
    ) -> dict[str, Part]:
        """The state after a token is the one before the next, or else its row's last."""
        offsets, row = self.targets.offsets, rows[row_index(spans, len(slots))]
        following = offsets[row] + start + positions(spans, len(slots)) + 1
        last = following == offsets[row + 1]

        def part(size: int, index: Tensor, chosen: Tensor) -> Part:
            values = states.index_select(0, upload(slots[chosen], states.device))
            return Part(size, upload(index[chosen], self.device), values.to(self.device))

        return {
            "hidden": part(len(self.targets.ids), following, ~last),
            "last_hidden": part(len(self.lengths), row, last),
        }


def _balanced_routers(parts: ModelParts) -> Routers:
    """The routers of a model that has a load-balancing loss."""
    routers = routers_of(parts)
    if not routers.top_k:
        raise ValueError(
            f"router_loss needs a mixture of experts with the usual load-balancing loss, and {parts.name} "
            "gives none. It is dense, or it balances its experts in another way."
        )
    return routers


def _distinct(
    sources: Tensor, choices: Choices, paths: Tensor | None, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """One token for each score that rows have in common, and which of those each token equals.

    Equal tokens have the same slot, id, temperature and kept set, and the same ``paths`` for the teacher.
    """
    keys = sources * vocab_size + choices.ids
    sets = None if choices.support is None else choices.support.keys()
    for condition in (choices.temperature, sets, paths):
        if condition is not None:
            kinds, kind = condition.unique(return_inverse=True)
            unique, keys = (keys * len(kinds) + kind).unique(return_inverse=True)
    return torch.empty_like(unique).scatter_(0, keys, torch.arange(len(keys))), keys
