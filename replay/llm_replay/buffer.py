"""The replay buffer: writes and draws in turn, under the storage's lock."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from torch import Tensor

from llm_data.arguments import require_type
from llm_data.kernels.arrays import Ints
from llm_data.record.trajectories import Trajectories
from llm_data.timing import stage, waiting
from llm_replay.arguments import deadline_after, flat_keys, keyed_priorities, positions_of, whole_number
from llm_replay.disk import checkpoint
from llm_replay.encoding.schema import Batch
from llm_replay.errors import EVICTED, NO_COPIES, Closed, NotEnoughRows
from llm_replay.late_fields import Backlog, Given, Lacking, given_columns, stored_update
from llm_replay.limiter import LimiterState, RateLimiter
from llm_replay.locating import buffer_folder
from llm_replay.prefetch import Prefetcher
from llm_replay.samplers.base import Sampler
from llm_replay.samplers.draws import DrawRequest, Pick, draw_request
from llm_replay.samplers.kept import KeptState, is_vacant
from llm_replay.samplers.keys import Keys
from llm_replay.samplers.kinds import is_saved_with, new_draws, saved_sampler
from llm_replay.samplers.readiness import group_keys
from llm_replay.samplers.uniform import UniformSampler
from llm_replay.storages.base import Storage
from llm_replay.storages.devices import tensors_on
from llm_replay.storages.memmap import open_storage

_MAX_VERSION = 2**31 - 1
_POLL_SECONDS = 0.05
"""A writer in another process cannot wake a reader that waits."""


class Sample(NamedTuple):
    """What ``draw`` returns."""

    batch: Batch
    """The rows, as ``sample`` gives them."""
    keys: Tensor
    """Each row's key, on the CPU. Keys are never reused."""
    weights: Tensor
    """Each row's importance weight, in (0, 1], on the batch's device. All 1 unless prioritized."""


class ReplayBuffer:
    """Keeps ``Trajectories`` or TensorDicts, and draws batches of the same kind. Safe across threads.

    ``len`` counts its rows, and indexing reads them, oldest first. Iterating is ``batches()``.

    Args:
        storage: where the rows are kept.
        sampler: how they are chosen. By default the store's own sampler if it has one, or uniformly.
        seed: makes the draws repeatable.
        batch_size: the ``n`` of a draw that asks for no size, as when iterating.
        prefetch: how many batches to read ahead in a thread. It never changes what is drawn.
        limiter: makes ``extend`` and ``sample`` wait for each other.
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None = None,
        seed: int | None = None,
        *,
        batch_size: int | None = None,
        prefetch: int = 0,
        limiter: RateLimiter | None = None,
    ) -> None:
        if not isinstance(storage, Storage) or not isinstance(sampler, Sampler | None):
            raise TypeError(
                f"ReplayBuffer takes a storage and then a sampler, not {storage!r} and {sampler!r}"
            )
        require_type("limiter", limiter, RateLimiter | None, "a RateLimiter")
        if limiter and storage.max_size and limiter.min_size > storage.max_size:
            raise ValueError(
                f"The limiter's min_size of {limiter.min_size} can never be reached in {storage}"
            )
        seed, depth = whole_number("seed", seed, least=0), whole_number("prefetch", prefetch, least=0)
        self._storage, self._batch_size = storage, whole_number("batch_size", batch_size)
        self._keys, self._backlog = Keys(storage), Backlog()
        with storage.lock:
            if storage.is_closed:
                raise ValueError(
                    "This storage was closed with its buffer. Make a new one, or open its store."
                )
            saved = storage.kept_state() if is_vacant(storage) else None
            if saved:
                self._keys.map.shifts = saved[0].values.get("keys", [])
                sampler = sampler or saved_sampler(saved[0].values)
            self._draws = new_draws(sampler or UniformSampler(), storage, seed)
            if storage.chunks.schema:
                self._draws.check_schema(storage.chunks.schema)
            self._draws.sync()
            try:
                self._kept = (
                    KeptState(storage, self._draws, saved) if sampler and is_vacant(storage) else None
                )
            except OSError:  # Let go of the store's lock, so that the caller can make room and try again.
                storage.close()
                raise
            self._limiter = LimiterState(limiter, storage.chunks.index.head) if limiter else None
            self._prefetcher = Prefetcher(storage, self._draws, depth) if depth else None

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        readonly: bool = False,
        *,
        durable: bool = False,
        sampler: Sampler | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        prefetch: int = 0,
        limiter: RateLimiter | None = None,
    ) -> Self:
        """Continue a store on disk, with its rows, capacity, version, sampler, use counts and priorities.

        Args:
            path: the folder of a ``LazyMemmapStorage``, or with ``readonly`` that of a checkpoint.
            readonly: read beside the store's writer, staying at one commit until a draw or ``refresh``.
                A reader counts its own draws, from none, and draws uniformly unless it is given a sampler.
            durable: as in ``LazyMemmapStorage``.
            sampler: takes the place of the store's own. One of the same class goes on with its counts.
            seed: as in the constructor.
            batch_size: as in the constructor.
            prefetch: as in the constructor.
            limiter: as in the constructor.
        """
        if isinstance(readonly, Sampler):
            raise TypeError(f"The second argument of open is readonly. Pass sampler={readonly!r}.")
        storage = open_storage(buffer_folder(Path(path)), readonly, durable)
        try:
            buffer = cls(storage, sampler, seed, batch_size=batch_size, prefetch=prefetch, limiter=limiter)
        except BaseException:
            storage.close()
            raise
        buffer._keys.follows_writer = readonly
        return buffer

    @property
    def storage(self) -> Storage:
        """Where the rows are kept. Another buffer may share it."""
        return self._storage

    @property
    def sampler(self) -> Sampler:
        """How the rows are chosen."""
        return self._draws.sampler

    @property
    def version(self) -> int:
        """The newest policy version that was written, or -1."""
        with self._storage.lock:
            self._storage.check_open()
            return self._storage.chunks.index.version

    def extend(
        self,
        batch: Trajectories | TensorDictBase,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Copy in all of the batch or none of it, evict the oldest groups, and return the new rows' keys.

        Args:
            batch: whole groups of ``Trajectories``, or a TensorDict whose first dimension is its rows.
            version: the policy version of rows whose tokens carry none, such as a TensorDict's.
            timeout: the most seconds to wait for a limiter before ``TimeoutError``.
        """
        version, deadline = whole_number("version", version, least=0), deadline_after(timeout)
        if version is not None and version > _MAX_VERSION:
            raise ValueError(f"version must be at most {_MAX_VERSION:,}, not {version:,}")
        with self._storage.lock:
            self._storage.check_open()
            while self._limiter and not self._limiter.may_write():
                self._wait("producer", deadline, "The consumer has not caught up")
            with stage("buffer"):
                keys = self._storage.write(batch, version, self._draws.check_schema)
                self._draws.sync()
            if self._limiter:
                self._limiter.wrote(len(keys))
            self._changed()
            return self._keys.public(keys)

    def sample(
        self,
        n: int | None = None,
        *,
        rows: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """A new batch. With too few eligible rows it raises ``NotEnoughRows``, or waits under a limiter.

        Args:
            n: exactly this many of what the sampler draws: rows, groups or slices. Beside ``rows`` or
                ``tokens``, at most this many.
            rows: as many draws as fit in this many rows.
            tokens: as many draws as fit in this many tokens.
            version: what lag is measured from; by default the buffer's version.
            timeout: the most seconds to wait for a limiter before ``TimeoutError``.
        """
        request, deadline = draw_request(n, rows, tokens, version, self._batch_size), deadline_after(timeout)
        with self._storage.lock:
            batch, pick = self._read_next(request, deadline)
            self._commit(pick)
        return batch

    def draw(
        self,
        n: int | None = None,
        *,
        rows: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
        beta: float | None = None,
    ) -> Sample:
        """As ``sample``, with the rows' keys and importance weights.

        ``beta`` takes the place of a ``PrioritizedSampler``'s own in this draw, to anneal it.
        """
        request, deadline = draw_request(n, rows, tokens, version, self._batch_size), deadline_after(timeout)
        with self._storage.lock:
            batch, pick = self._read_next(request, deadline)
            weights = self._draws.importance(pick, beta)
            self._commit(pick)
            keys = self._keys.public(pick.keys)
        return Sample(batch, keys, tensors_on(self._storage.device, {"": torch.from_numpy(weights)})[""])

    def batches(
        self,
        n: int | None = None,
        *,
        rows: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
    ) -> Iterator[Batch]:
        """Batches as ``sample`` gives them, until an epoch ends, too few rows are eligible, or ``close``."""
        request = draw_request(n, rows, tokens, version, self._batch_size)
        while True:
            try:
                batch = self.sample(n, rows=rows, tokens=tokens, version=version)
            except (NotEnoughRows, Closed):
                return
            yield batch
            with self._storage.lock:
                if self._storage.is_closed:
                    return
                self._sync()
                if self._draws.start_epoch(request):
                    return

    def update_priorities(self, keys: Tensor | ArrayLike, priorities: Tensor | ArrayLike) -> None:
        """Set the priorities of a ``PrioritizedSampler``, or refuse them all if one is not finite and >= 0.

        Args:
            keys: from ``draw`` or ``extend``. That of a row which has been evicted since is ignored.
            priorities: one for each key, or one for all.
        """
        flat, values = keyed_priorities(keys, priorities)
        with self._storage.lock, stage("buffer"):
            self._sync()
            self._draws.set_priorities(self._keys.stored(flat), values)
            self._changed()

    def update(
        self,
        keys: Tensor | ArrayLike,
        *,
        reward: Tensor | ArrayLike | None = None,
        advantage: Tensor | ArrayLike | None = None,
        rows: Mapping[str, Any] | None = None,
        tokens: Mapping[str, Any] | None = None,
    ) -> None:
        """Set fields of stored rows: all of them or none. On disk, an update that returned survives a kill.

        Args:
            keys: from ``extend``, ``draw`` or ``lacking``. That of an evicted row is ignored.
            reward: one for each key, or one for all. It goes to every row of the key's episode. NaN or None
                in a list marks an episode as judged, with no score.
            advantage: one for each key, or one for all.
            rows: row extras by name, each [len(keys), ...].
            tokens: token extras by name: flat, [T, ...] over those rows in order, or one tensor a row.
        """
        flat = flat_keys(keys)
        given = given_columns(len(flat), reward, advantage, rows, tokens)
        with self._storage.lock, stage("buffer"):
            self._update(flat, given)

    def lacking(self, field: str, n: int | None = None, *, timeout: float = 0, lease: float = 0) -> Lacking:
        """The oldest groups in which a row still lacks ``field``, and their rows' keys. It is not a draw.

        Args:
            field: a name as in a sampler's ``require``.
            n: at most this many groups; by default all.
            timeout: the most seconds to wait for one. Then the batch has no rows.
            lease: for this many seconds, the groups go to no other caller. So several judges share the work,
                and that of one which died is handed out again.
        """
        require_type("field", field, str, "a field's name")
        most, deadline = whole_number("n", n), deadline_after(timeout)
        with self._storage.lock:
            while not len(firsts := self._find_lacking(field, most)) and time.monotonic() < deadline:
                with contextlib.suppress(TimeoutError):
                    self._wait("judge", deadline, "")
            return self._hand_out(field, firsts, lease)

    def summary(self, index: Any = slice(None)) -> dict[Any, Tensor]:
        """One value a row, for the rows of ``buffer[index]``, with no token decoded.

        The keys are each "rows.*" column of ``Trajectories`` or each field of a TensorDict, "lengths" in
        tokens, and "version", that of the row's oldest policy token.
        """
        with self._storage.lock:
            return tensors_on(self._storage.device, self._storage.summary(self._keys_at(index).ravel()))

    def refresh(self) -> None:
        """Move a read-only buffer on to the writer's newest commit."""
        with self._storage.lock:
            self._storage.check_open()
            self._storage.refresh()
            self._draws.sync()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows and the state of the draws to the folder ``path``, atomically."""
        with self._storage.lock, stage("buffer"):
            self._sync()
            state = self._draws.state()
            limiter = self._limiter.state() if self._limiter else None
            state.values.update(limiter=limiter, keys=self._keys.shifts)
            self._storage.save(Path(path), state)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go back to the checkpoint at ``path``: the draws that follow are those that followed its ``save``.

        The rows that this buffer holds are dropped, from its store on disk too. A key that it gave out for
        a dropped row is then ignored, like that of an evicted one.
        """
        with self._storage.lock:
            self._storage.check_open()
            old_tail = self._storage.chunks.index.tail
            source, state = checkpoint.read(buffer_folder(Path(path)))
            with contextlib.closing(source):
                is_same = is_saved_with(self.sampler, state.values, len(source.index))
                self._storage.load(source)
            index = self._storage.chunks.index
            self._keys.map.go_back(old_tail, state.values.get("keys", []), index.tail)
            if is_same:
                self._draws.load_state(state)
            self._draws.sync()
            if self._prefetcher:
                self._prefetcher.forget()
            if self._limiter:
                self._limiter = LimiterState(self._limiter.limiter, index.head, state.values["limiter"])
            if self._kept:
                self._kept.copy()
            elif self._keys.map.shifts and is_vacant(self._storage):
                self._kept = KeptState(self._storage, self._draws, None)
            self._changed()

    def close(self) -> None:
        """Let go of memory, files and the writer's lock. Threads that are waiting get a ``ValueError``."""
        with self._storage.lock:
            if self._prefetcher:
                self._prefetcher.forget()
            try:
                if self._kept and not self._storage.is_closed:
                    self._kept.close()
            finally:
                self._storage.close()
                self._storage.lock.notify_all()
        if self._prefetcher:
            self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def __len__(self) -> int:
        with self._storage.lock:
            self._storage.check_open()
            return len(self._storage)

    def __getitem__(self, index: Any) -> Batch:
        """Rows by position, oldest first: an int, a slice, a list or tensor of positions, or a mask."""
        with self._storage.lock:
            keys = self._keys_at(index)
            batch = self._read(keys.ravel())
        return batch if keys.ndim or isinstance(batch, Trajectories) else batch[0]

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.storage}, {self.sampler})"

    def __getstate__(self) -> NoReturn:
        raise TypeError(NO_COPIES)

    def _read_next(self, request: DrawRequest, deadline: float) -> tuple[Batch, Pick]:
        """The next batch. Nothing is used up until its pick is passed to ``_commit``."""
        while isinstance(pick := self._pick(request), str):
            self._wait("trainer", deadline, pick)
        with stage("buffer"):
            batch = self._prefetcher.take(request, pick) if self._prefetcher else None
            return self._storage.deliver(self._draws.read(pick) if batch is None else batch), pick

    def _read(self, keys: Ints) -> Batch:
        return self._storage.deliver(self._storage.read(keys))

    def _pick(self, request: DrawRequest) -> Pick | str:
        """The next draw, or why the consumer has to wait."""
        storage, draws = self._storage, self._draws
        storage.check_open()
        storage.refresh()
        draws.sync()
        draws.start_epoch(request)
        if self._limiter is None:
            return draws.pick(request)
        try:
            pick = draws.pick(request)
            if self._limiter.may_draw(pick.keys.size, len(storage), storage.chunks.index.tail):
                return pick
            reason = "The rate limiter needs more rows to be written first"
        except NotEnoughRows as error:
            if draws.can_never_give(request, storage.max_size or storage.max_tokens or 0):
                raise ValueError(f"{error}. Waiting would never end: {storage} cannot hold enough.") from None
            reason = str(error)
        if not self._limiter.may_write():
            self._limiter.starved()
            storage.lock.notify_all()
        return reason

    def _commit(self, pick: Pick) -> None:
        self._draws.commit(pick)
        if self._limiter:
            self._limiter.drew(pick.keys.size)
        self._changed()

    def _update(self, keys: Ints, given: Given) -> None:
        self._sync()
        live, columns = stored_update(self._storage.chunks, self._keys.stored(keys), given)
        if len(live):
            self._storage.update(live, columns)
            self._draws.sync()
            self._changed()

    def _find_lacking(self, field: str, most: int | None) -> Ints:
        self.refresh()
        return self._backlog.find(self._storage.chunks, field, most)

    def _hand_out(self, field: str, firsts: Ints, lease: float) -> Lacking:
        keys = group_keys(self._storage.chunks.index, firsts) if len(firsts) else firsts
        batch = self._read(keys)
        self._backlog.lease(field, firsts, lease)
        return Lacking(batch, self._keys.public(keys))

    def _sync(self) -> None:
        """Raise if the storage is closed, and take in what any buffer has written to it."""
        self._storage.check_open()
        self._draws.sync()

    def _changed(self) -> None:
        """Call after anything that changes the next draws."""
        if self._limiter:
            self._storage.lock.notify_all()
        if self._prefetcher:
            self._prefetcher.schedule()

    def _wait(self, who: str, deadline: float, reason: str) -> None:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(reason)
        with waiting(who, "buffer"):
            self._storage.lock.wait(min(left, _POLL_SECONDS))
        self._storage.check_open()

    def _held_keys(self) -> range:
        """With ``_read_keys``, how the writers of ``llm_data.files`` read every row without a draw."""
        with self._storage.lock:
            self._storage.check_open()
            return range(self._storage.chunks.index.head, self._storage.chunks.index.tail)

    def _read_keys(self, keys: range) -> Batch:
        with self._storage.lock:
            held = self._held_keys()
            if keys[0] not in held or keys[-1] not in held:
                raise RuntimeError(EVICTED)
            return self._read(np.arange(keys.start, keys.stop))

    def _keys_at(self, index: Any) -> Ints:
        return np.asarray(self._storage.chunks.index.keys_at(positions_of(index, len(self))))
