"""Slices: a few consecutive steps of an episode."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import torch

from llm_data.kernels.arrays import Ints
from llm_data.kernels.ragged import offsets_of, positions, row_index
from llm_data.record.selection import truncate
from llm_data.record.trajectories import Trajectories
from llm_replay.arguments import check_fields
from llm_replay.encoding.constants import HAS_POLICY_TOKENS
from llm_replay.encoding.schema import Batch, Schema
from llm_replay.samplers.base import Sampler
from llm_replay.samplers.draws import Draws, Pick


@dataclass(frozen=True)
class SliceSampler(Sampler):
    """Draws ``steps`` consecutive steps, with replacement: an episode's last, or from a random place.

    In Trajectories a step is a turn that has policy tokens. Each row with a step is as likely as any other.
    It keeps its prefix, its mask narrows to the chosen turns, and what follows them is cut off. A row with
    fewer steps comes whole.

    In TensorDicts a step is a row, and an episode is a run of rows with one value of ``episode_key``, across
    writes too. Each slice that lies within an episode is as likely as any other. A batch of n slices has
    the shape [n, steps].

    It takes the limits of a ``Sampler``. ``max_uses`` counts rows of Trajectories, and slices of TensorDicts.

    Args:
        steps: the length of a slice.
        where: "random" or "last".
        episode_key: for TensorDicts, the field that names each row's episode.
    """

    steps: int
    _: KW_ONLY
    where: Literal["random", "last"] = "random"
    episode_key: str | tuple[str, ...] = "episode"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, steps=1)
        if self.where not in ("random", "last"):
            raise ValueError(f'where must be "random" or "last", not {self.where!r}')


class SliceDraws(Draws):
    sampler: SliceSampler
    unit = "slice"
    _in_rows = False
    """Whether a step is a row, as in TensorDicts."""

    def check_schema(self, schema: Schema) -> None:
        key = self.sampler.episode_key
        if not schema.has_tokens and key not in (names := [column.name for column in schema.columns]):
            raise ValueError(f"{key!r} is not among the fields {names}. Set SliceSampler's episode_key.")

    def sync(self, until: int | None = None) -> None:
        schema = self._storage.chunks.schema
        self._in_rows = schema is not None and not schema.has_tokens
        super().sync(until)

    def read(self, pick: Pick) -> Batch:
        batch = self._storage.decoded(pick.keys)
        if self._in_rows:
            return batch
        if self.sampler.where == "last":
            return _narrow(batch, self.sampler.steps, None)
        fractions = np.random.default_rng(pick.after.random % 2**64).random(len(batch))
        return _narrow(batch, self.sampler.steps, torch.from_numpy(fractions))

    @property
    def _span(self) -> int:
        return self.sampler.steps if self._in_rows else 1

    def expand(self, draws: Ints) -> Ints:
        return draws[:, None] + np.arange(self.sampler.steps) if self._in_rows else draws

    def _add(self, keys: Ints) -> None:
        chunks, index = self._storage.chunks, self._index
        if not self._in_rows:
            self._set_weights(keys, (index.entries["flags"][keys - index.head] & HAS_POLICY_TOKENS) > 0)
            return
        assert chunks.schema is not None
        self.check_schema(chunks.schema)  # Another buffer or process may have made the first write.
        steps, episode_key = self.sampler.steps, self.sampler.episode_key
        # New rows can complete the slices that start just before them, or carry their episode on.
        keys = np.arange(max(index.head, keys[0] - steps), keys[-1] + 1)
        names = chunks.read(keys, [episode_key])[episode_key].reshape(len(keys), -1)
        ends = np.append(np.flatnonzero((names[1:] != names[:-1]).any(1).numpy()) + 1, len(keys))
        steps_left = np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(len(keys))
        self._set_weights(keys, steps_left == steps if self.sampler.where == "last" else steps_left >= steps)


def _narrow(batch: Trajectories, steps: int, fractions: torch.Tensor | None) -> Trajectories:
    """Train ``steps`` steps of each row: the last, or those that start ``fractions`` of the way along."""
    turns, offsets, total = batch.turns, batch.offsets, len(batch.tokens.ids)
    turn_row = row_index(batch.turn_offsets, len(turns.start))
    sampled = offsets_of(batch.tokens.mask)
    is_step = sampled[offsets[turn_row] + turns.stop] > sampled[offsets[turn_row] + turns.start]
    steps_before = offsets_of(is_step)[batch.turn_offsets]
    spare = (steps_before.diff() - steps).clamp(min=0)
    if not spare.any():
        return batch
    skipped = spare if fractions is None else (fractions * (spare + 1)).long()

    # Rows that keep their start or their end index past the last step, so one more entry is added.
    step_turns = torch.cat([is_step.nonzero()[:, 0], turn_row.new_tensor([len(turn_row)])])
    first = step_turns[steps_before[:-1] + skipped]
    last = step_turns[(steps_before[:-1] + skipped + steps - 1).clamp(max=len(step_turns) - 1)]
    starts, stops = (torch.nn.functional.pad(edge, (0, 1)) for edge in (turns.start, turns.stop))
    trained = positions(offsets, total) >= batch.per_token(torch.where(skipped > 0, starts[first], 0))
    lengths = torch.where(skipped < spare, stops[last], batch.lengths)
    return Trajectories.from_columns(truncate(batch.with_mask(trained).columns(), lengths))
