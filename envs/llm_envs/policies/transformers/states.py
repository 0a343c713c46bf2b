"""The recurrent states of a step: updated in place for replies under way, and computed anew for prompts."""

import itertools
from collections import abc
from typing import NamedTuple

import numpy as np
import torch

from llm_data.kernels.devices import upload
from llm_data.models.recurrent import Step
from llm_envs.policies.transformers.sequence import Sequence

State = list[torch.Tensor]
"""One sequence's state in each recurrent function, in the order in which the model calls them."""


class LiveStates:
    """The states of the replies under way, in adjacent rows so that a step updates them with no copy."""

    def __init__(self) -> None:
        self.rows: dict[Sequence, int] = {}
        self._tensors: list[torch.Tensor] = []

    def of_call(self, index: int) -> torch.Tensor:
        return self._tensors[index][: len(self.rows)]

    def add(self, states: dict[Sequence, State]) -> None:
        if not states:
            return
        used = len(self.rows)
        if not self._tensors:
            self._tensors = [x.new_empty(0, *x.shape) for x in next(iter(states.values()))]
        for index, new in enumerate(zip(*states.values(), strict=True)):
            held = self._tensors[index]
            if len(held) < used + len(new):
                self._tensors[index] = held.new_empty(used * 3 // 2 + len(new), *held.shape[1:])
                self._tensors[index][:used] = held[:used]
            torch.stack(new, out=self._tensors[index][used : used + len(new)])
        self.rows.update(zip(states, itertools.count(used)))

    def copy_of(self, sequence: Sequence) -> State:
        return [x[self.rows[sequence]].clone() for x in self._tensors]

    def remove(self, ended: abc.Collection[Sequence]) -> None:
        """The last rows move into the gaps."""
        gaps = sorted((self.rows.pop(sequence) for sequence in ended), reverse=True)
        for sequence, row in self.rows.items():
            if row >= len(self.rows):
                self.rows[sequence] = gaps.pop()
                for x in self._tensors:
                    x[self.rows[sequence]] = x[row]
        if not self.rows:
            self._tensors = []


class Span(NamedTuple):
    """Prompt tokens that a step reads in one go."""

    length: int
    start: State | None

    @property
    def bucket(self) -> tuple[bool, int]:
        """Spans that agree in this are padded into one call, which at most doubles their work."""
        return self.start is None, max(self.length, 15).bit_length()


class RecurrentPass:
    """Runs a step's recurrent functions. Its slots are a token for each live row, and then the spans."""

    def __init__(self, live: LiveStates, spans: list[Span], in_place: bool, device: torch.device) -> None:
        self._live, self._in_place, self._calls = live, in_place, 0
        self.final: list[State] = [[] for _ in spans]
        """The state after each span."""
        self._buckets: list[tuple[list[Span], torch.Tensor, torch.Tensor]] = []
        first = len(live.rows)
        for _, alike in itertools.groupby(spans, lambda span: span.bucket):
            members = list(alike)
            lengths = np.array([span.length for span in members], np.int64)
            within = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
            slots = (first + lengths.cumsum() - lengths)[:, None] + within
            on_device = [upload(torch.from_numpy(x), device) for x in (slots, lengths)]
            self._buckets.append((members, on_device[0], on_device[1]))
            first += int(lengths.sum())

    def __call__(self, step: Step, inputs: abc.Sequence[torch.Tensor]) -> torch.Tensor:
        index, device = self._calls, inputs[0].device
        self._calls += 1
        outputs = [self._advance(step, inputs, self._live.of_call(index))] if self._live.rows else []
        finals = iter(self.final)
        for spans, slots, lengths in self._buckets:
            starts = [span.start[index] for span in spans if span.start is not None]
            rows = [x[0][slots.to(device)] for x in inputs]
            output, final = step(rows, torch.stack(starts) if starts else None, lengths.to(device))
            assert final is not None
            for span, own_output, state in zip(spans, output, final, strict=True):
                outputs.append(own_output[: span.length])
                next(finals).append(state.clone())  # A view would keep the whole bucket's states alive.
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _advance(self, step: Step, inputs: abc.Sequence[torch.Tensor], state: torch.Tensor) -> torch.Tensor:
        tokens = [x[0, : len(state), None] for x in inputs]
        if self._in_place:
            return step.advance(tokens, state)[:, 0]
        output, final = step(tokens, state, torch.ones(len(state), dtype=torch.int64, device=state.device))
        assert final is not None
        state.copy_(final)
        return output[:, 0]
