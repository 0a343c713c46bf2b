"""``TransformersPolicy``: requests join a running batch, advance a token a step, and leave when done."""

import asyncio
import functools
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from llm_data.chat.processor import is_processor, tokenizer_of
from llm_data.models.images import require_vision
from llm_data.models.parts import unwrap
from llm_data.models.settings import context_limit, eos_ids
from llm_data.models.sharding import is_sharded
from llm_data.models.twin import clone
from llm_data.record.fields import Finish
from llm_envs.policies.protocol import Distribution, Reply, Request, Sampling
from llm_envs.policies.sampling import (
    checked_sampling,
    default_stop_ids,
    distribution_of,
    processor_of_images,
    records_support,
    sampling_for,
    token_budget,
)
from llm_envs.policies.transformers.engines import Engines
from llm_envs.policies.transformers.gathered import GatheredModel
from llm_envs.policies.transformers.sampler import sample
from llm_envs.policies.transformers.sequence import PromptImages, Sequence
from llm_envs.policies.transformers.weights import with_weights
from llm_envs.policies.weights import Weights, fingerprint
from llm_envs.threads.compute import compute

# Episodes that start together reach the policy within this many turns of the event loop of one another.
_QUIET_TURNS = 8
# While nothing happens, steps follow one another for this long, which saves a change of threads for each.
_BURST_SECONDS = 0.05


@dataclass(slots=True)
class _Pending:
    """A request under way: when its sequence must end, and the future that gets the reply."""

    cap: int
    finish_at_cap: Finish
    stop_ids: frozenset[int]
    stop: tuple[str, ...]
    reply: asyncio.Future[Reply]


class TransformersPolicy:
    """Samples from a causal transformers model, on the device where it is.

    The policy reads the model's own tensors until ``snapshot`` is called or other weights are given, and
    from then on a copy. It never changes the model: not its weights, mode, dropout or attention.
    Log-probs reflect the temperature, and top-k and top-p only under ``record_support``, so that ``score``
    gives the same.

    Args:
        model: a causal language model, which may be compiled, a PEFT model, or under DDP or FSDP2.
        tokenizer: the model's transformers tokenizer, or its processor if prompts may hold images.
        sampling: how replies are sampled. By default, ``Sampling()``.
        context_length: the most tokens in a prompt and its reply. By default, the model's own limit.
        max_batch_size: the most replies that advance at once. Others wait their turn.
        cache_tokens: how many tokens of finished replies and their prompts stay cached for later turns.
        cache_states: how many states of a recurrent or hybrid model stay cached, each after one such token.
    """

    tokenizer: Any
    """The tokenizer whose ids the policy reads and writes."""
    processor: Any
    """The processor that was given in place of a tokenizer, or None."""
    sampling: Sampling
    """The settings of requests that carry none."""
    context_length: int
    """The most tokens in a prompt and its reply together."""
    version: int
    """The version of the weights that now sample, which starts at 0."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sampling: Sampling | None = None,
        *,
        context_length: int | None = None,
        max_batch_size: int = 128,
        cache_tokens: int = 16_384,
        cache_states: int = 128,
    ) -> None:
        model = unwrap(model)
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise TypeError(f"TransformersPolicy needs a causal language model, not {type(model).__name__}")
        if max_batch_size < 1 or min(cache_tokens, cache_states) < 0:
            raise ValueError(
                f"Expected {max_batch_size=} above 0, and {cache_tokens=} and {cache_states=} at least 0"
            )
        self.tokenizer = tokenizer_of(tokenizer)
        self.processor = tokenizer if is_processor(tokenizer) else None
        self.sampling = checked_sampling(sampling)
        self.context_length = _context_length(context_limit(model), context_length)
        self.version = 0
        self._max_batch_size, self._cache_tokens = max_batch_size, cache_tokens
        self._cache_states = cache_states
        self._stop_ids = default_stop_ids(self.tokenizer, eos_ids(model))
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._pending: dict[Sequence, _Pending] = {}
        self._updates_waiting = 0
        self._driver: asyncio.Task[None] | None = None
        # The lock guards what follows, and makes a weight update fall between two steps.
        self._lock = threading.RLock()
        self._model, self._owns_model = model, False
        self._engine: Engines | None = None
        self._fingerprint: object = None
        self._sharded = GatheredModel(model, self._lock, self._drop_cache) if is_sharded(model) else None
        if self._sharded is not None:
            self._model, self._owns_model = self._sharded.model, True

    async def generate(self, request: Request) -> Reply:
        """Sample the reply to ``request``, in one batch with the others that are under way."""
        sampling = sampling_for(request, self.sampling)
        cap, finish_at_cap = token_budget(request, sampling, self.context_length)
        sequence = self._sequence(request, sampling)
        stop_ids = self._stop_ids if sampling.stop_ids is None else frozenset(sampling.stop_ids)
        pending = _Pending(cap, finish_at_cap, stop_ids, tuple(sampling.stop), asyncio.Future())
        self._pending[sequence] = pending
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await pending.reply
        finally:
            self._pending.pop(sequence, None)

    async def update_weights(self, weights: Weights, version: int) -> None:
        """Sample from ``weights`` from now on, in replies under way too, and free the cache.

        Args:
            weights: a model, its state dict, or a folder that holds a model or a PEFT adapter. Anything but
                the policy's own model is loaded into a private copy. Weights that do not fit change nothing.
            version: what the tokens that they sample carry.
        """
        self._updates_waiting += 1
        try:
            await compute(lambda: self._load(weights, version))
        finally:
            self._updates_waiting -= 1

    def snapshot(self) -> None:
        """Sample from a copy of the model from now on, so that the model may be trained meanwhile."""
        with self._lock:
            if self._sharded is not None:
                self._sharded.keep()
            elif not self._owns_model:
                self._model, self._owns_model, self._engine = clone(self._model), True, None

    def gathered(self) -> AbstractContextManager[None]:
        """A block in which each rank of a sharded model holds its weights whole. All must enter it.

        Collectors and ``evaluate`` do so by themselves. For any other model, it does nothing.
        """
        return nullcontext() if self._sharded is None else self._sharded.gathered()

    @property
    def shared_model(self) -> torch.nn.Module | None:
        """The trainer's model while the policy reads its tensors, and None once it has a copy."""
        if self._sharded is not None:
            return self._sharded.shared_model
        return None if self._owns_model else self._model

    async def close(self) -> None:
        """Free the cache. The policy may still be used, and then builds a new one."""
        await compute(self._drop_cache)

    def _sequence(self, request: Request, sampling: Sampling) -> Sequence:
        ids = list(map(int, request.prompt_ids))
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            worst = min(ids) if min(ids) < 0 else max(ids)
            raise ValueError(f"The prompt holds id {worst}, outside the vocabulary of {self._vocabulary}")
        sequence = Sequence(ids, ids.copy(), np.random.default_rng(request.seed), distribution_of(sampling))
        if request.images:
            require_vision(self._model, "The prompt")
            processor = processor_of_images(request.images, len(ids), self.processor)
            sequence.shown = PromptImages(request.images, processor)
        sequence.support = [] if records_support(sampling) else None
        sequence.routes = [] if sampling.record_routes else None
        return sequence

    def _drop_cache(self) -> None:
        with self._lock:
            self._engine = None

    @torch.inference_mode()
    def _load(self, weights: Weights, version: int) -> None:
        with self._lock:
            self._engine = None
            if self._sharded is not None:
                self._model = self._sharded.load(weights)
            elif unwrap(weights) is not self._model:
                self._model = with_weights(self._model, weights, in_place=self._owns_model)
                self._owns_model = True
            self.version = version

    async def _drive(self) -> None:
        """Step the model for as long as anyone waits for a reply."""
        was_idle = True
        while running := await self._next_batch():
            try:
                ended = await compute(functools.partial(self._steps, running, len(self._pending), was_idle))
            except Exception as error:
                ended = dict.fromkeys(running, error)
            was_idle = False
            for sequence, outcome in ended.items():
                self._pending.pop(sequence, None)
                if (reply := running[sequence].reply).done():
                    continue
                if isinstance(outcome, Exception):
                    reply.set_exception(outcome)
                else:
                    reply.set_result(outcome)

    async def _next_batch(self) -> dict[Sequence, _Pending]:
        """The oldest requests, once new ones have stopped arriving."""
        seen = -1
        while seen < len(self._pending) < self._max_batch_size:
            seen = len(self._pending)
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)
        return dict(zip(self._pending, list(self._pending.values())[: self._max_batch_size], strict=False))

    def _steps(
        self, running: dict[Sequence, _Pending], requests: int, was_idle: bool
    ) -> dict[Sequence, Reply | Exception]:
        """Step until a reply ends, the number of ``requests`` changes, weights arrive or time is up."""
        deadline = time.monotonic() + _BURST_SECONDS
        while not (ended := self._step(running, was_idle)):
            if len(self._pending) != requests or self._updates_waiting or time.monotonic() > deadline:
                break
            was_idle = False
        return ended

    @torch.inference_mode()
    def _step(self, running: dict[Sequence, _Pending], was_idle: bool) -> dict[Sequence, Reply | Exception]:
        """Sample a token for each sequence, and return the replies that it ends."""
        # Autocast belongs to a thread, and steps run now on the trainer's and now on a worker.
        with self._lock, torch.autocast(self._model.device.type, enabled=False):
            if self._sharded is not None:
                self._sharded.require_current(was_idle)
            elif was_idle and not self._owns_model:
                self._notice_training()
            # A step that fails leaves its cache half written, so the engine is kept only on success.
            engine, self._engine = self._engine, None
            engine = engine or Engines(self._model, self._cache_tokens, self._cache_states)
            step, refused = engine.step(list(running))
            ended: dict[Sequence, Reply | Exception] = {**refused}
            if step is None:
                self._engine = engine
                return ended
            tokens, log_probs = sample(step)
            self._engine, version = engine, self.version
        for sequence, token, log_prob in zip(step.sequences, tokens, log_probs, strict=True):
            sequence.append(token, log_prob, version)
            if self._stops(sequence, running[sequence]):
                ended[sequence] = _reply(sequence, Finish.STOP)
            elif len(sequence.log_probs) == running[sequence].cap:
                ended[sequence] = _reply(sequence, running[sequence].finish_at_cap)
        return ended

    def _notice_training(self) -> None:
        """Drop the cache if the shared model has been trained or moved without an ``update_weights``."""
        current = fingerprint(self._model, addresses=True)
        if current != self._fingerprint:
            self._engine, self._fingerprint = None, current

    def _stops(self, sequence: Sequence, pending: _Pending) -> bool:
        if sequence.ids[-1] in pending.stop_ids:
            return True
        if not pending.stop:
            return False
        # A token is at least a byte. One more keeps the leading space that some decoders strip.
        tail = min(len(sequence.log_probs), 1 + max(len(stop.encode()) for stop in pending.stop))
        text = self.tokenizer.decode(sequence.ids[-tail:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in pending.stop)


def _reply(sequence: Sequence, finish: Finish) -> Reply:
    count, log_probs_of = len(sequence.log_probs), Distribution(sequence.distribution.temperature or 1.0)
    columns: dict[str, Any] = {}
    prompt_columns = {}
    if sequence.support is not None:
        log_probs_of = sequence.distribution
        with torch.inference_mode(False):
            columns["support.ids"] = list(map(torch.from_numpy, sequence.support))
    if sequence.routes is not None:
        with torch.inference_mode(False):
            routes = sequence.route_column()
        prompt_columns["tokens.routes"], columns["tokens.routes"] = routes[:-count], routes[-count:]
    return Reply(
        sequence.ids[-count:],
        sequence.log_probs,
        sequence.versions,
        finish=finish,
        sampled_from=sequence.distribution,
        log_probs_of=log_probs_of,
        columns=columns,
        prompt_columns=prompt_columns,
    )


def _context_length(limit: int | None, asked: int | None) -> int:
    if asked is None:
        return limit or 2**31 - 1
    if asked < 2 or asked > (limit or asked):
        raise ValueError(f"context_length must be at least 2 and within the model's {limit}, got {asked}")
    return asked
