"""What every policy promises: token ids go in, and ids come out with their log-probs and versions.

1. A reply holds exactly the ids that were sampled. A stop token is its last id, with its log-prob.
2. A reply depends on the prompt, the seed and the weights, and not on what else is being generated.
3. Each token carries the version of the weights that sampled it. No cache outlives a weight update.
4. Cancelling ``generate`` abandons that request and disturbs no other.
"""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from llm_data.chat.template import template_for
from llm_data.record.fields import Finish

Weights: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor] | str | os.PathLike[str]
"""A model, its state dict, or a folder written by ``save_pretrained``."""


class Distribution(NamedTuple):
    """How logits become probabilities. Temperature 0 is greedy; ``top_k=0`` and ``top_p=1`` are off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Sampling:
    """How replies are sampled. Nothing is taken from the model's generation config.

    Args:
        max_new_tokens: the most tokens in one reply.
        temperature: 0 is greedy.
        top_k: sample among this many likeliest tokens; 0 is off.
        top_p: sample among the fewest likeliest tokens that hold this much probability; 1 is off.
        stop_ids: tokens that end a reply. By default, the tokenizer's EOS and the special tokens with which
            its chat template closes a reply. Empty means that no token does.
        stop: strings that end a reply. The token that completes one is kept whole.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_ids: Sequence[int] | None = None
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be an integer of at least 1, got {self.max_new_tokens!r}")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 (greedy) or positive, got {self.temperature}")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise ValueError(f"top_k must be 0 (off) or a positive integer, got {self.top_k!r}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1 (off), got {self.top_p}")
        if isinstance(self.stop, str) or not all(self.stop):
            raise ValueError(f"stop must be a list of non-empty strings, got {self.stop!r}")
        ids: object = () if self.stop_ids is None else self.stop_ids
        if not isinstance(ids, Collection) or not all(isinstance(i, Integral) and int(i) >= 0 for i in ids):
            raise ValueError(f"stop_ids must be a list of token ids (text goes in stop), got {ids!r}")

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.temperature, self.top_k, self.top_p)

    def stop_ids_for(self, tokenizer: Any) -> frozenset[int]:
        """``stop_ids``, or their default for this tokenizer."""
        if self.stop_ids is not None:
            return frozenset(map(int, self.stop_ids))
        stops = {tokenizer.eos_token_id} - {None}
        if getattr(tokenizer, "chat_template", None):  # Gemma's and Phi's turns do not end at their EOS.
            template = template_for(tokenizer, None, None)
            stops |= {token for token, text in template.codec.added.items() if text in template.stops}
        return frozenset(stops)


@dataclass(frozen=True, slots=True)
class Request:
    """One reply to sample."""

    prompt_ids: Sequence[int]
    """The whole context, which must leave room for a token. Do not change it until the reply arrives."""
    seed: int
    """In ``[0, 2**63)``. Give each turn of an episode a seed of its own."""
    max_new_tokens: int | None = None
    """Lowers the policy's own cap for this reply."""

    def budget(self, sampling: Sampling, context_length: int) -> tuple[int, Finish]:
        """The most tokens that the reply may have, and its finish reason if it gets that far."""
        if len(self.prompt_ids) == 0:
            raise ValueError("The prompt is empty: a policy needs at least one token to continue")
        room = context_length - len(self.prompt_ids)
        if room < 1:
            raise ValueError(
                f"A prompt of {len(self.prompt_ids)} tokens leaves no room in a context of {context_length}"
            )
        cap = sampling.max_new_tokens
        if self.max_new_tokens is not None:
            if self.max_new_tokens < 1:
                raise ValueError(f"max_new_tokens must be at least 1, got {self.max_new_tokens}")
            cap = min(cap, self.max_new_tokens)
        return (cap, Finish.LENGTH) if cap <= room else (room, Finish.CONTEXT)


@dataclass(frozen=True, slots=True)
class Reply:
    """What was sampled. The three lists line up, and hold at least one token."""

    ids: list[int]
    log_probs: list[float]
    versions: list[int]
    finish: Finish
    """STOP, LENGTH (the token cap) or CONTEXT (the context is full)."""
    sampled_from: Distribution
    """Becomes the row's ``temperature``, ``top_k`` and ``top_p``."""
    log_probs_of: Distribution
    """What ``log_probs`` reflect, which becomes the row's ``log_prob_*``. Its temperature is never 0."""


class Policy(Protocol):
    """Anything that continues token ids. Call it from one event loop at a time."""

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer whose ids the policy reads and writes."""

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its reply together."""

    @property
    def version(self) -> int:
        """The version of the weights that now sample, which starts at 0."""

    async def generate(self, request: Request) -> Reply:
        """Sample one reply. Many calls run at once, and the policy batches them as it can."""

    async def update_weights(self, weights: Weights, version: int) -> None:
        """Sample from ``weights`` from now on, in replies that are under way too.

        When this returns, the caller may change ``weights`` again, if ``snapshot`` was ever called.
        """

    def snapshot(self) -> None:
        """Stop sharing memory with the trainer's model, for good. A policy that shares none does nothing."""
