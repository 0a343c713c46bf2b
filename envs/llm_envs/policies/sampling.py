"""``Sampling``, and what it comes to for one tokenizer and one request."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from llm_data.chat.template import template_for
from llm_data.record.fields import Finish
from llm_envs.policies.protocol import Distribution, Request


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How replies are sampled. Nothing is taken from the model's generation config.

    Attributes:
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


def checked_sampling(sampling: Sampling | None) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TypeError(f"sampling must be a Sampling, such as Sampling(temperature=0.7), got {sampling!r}")
    return sampling or Sampling()


def distribution_of(sampling: Sampling) -> Distribution:
    return Distribution(sampling.temperature, sampling.top_k, sampling.top_p)


def stop_ids_of(sampling: Sampling, tokenizer: Any) -> frozenset[int]:
    """``stop_ids``, or their default for this tokenizer."""
    if sampling.stop_ids is not None:
        return frozenset(map(int, sampling.stop_ids))
    stops = {tokenizer.eos_token_id} - {None}
    if getattr(tokenizer, "chat_template", None):  # Gemma's and Phi's turns do not end at their EOS.
        template = template_for(tokenizer, None, None)
        stops |= {token for token, text in template.codec.added.items() if text in template.stops}
    return frozenset(stops)


def token_budget(request: Request, sampling: Sampling, context_length: int) -> tuple[int, Finish]:
    """The most tokens that the reply may have, and its finish reason if it gets that far."""
    length = len(request.prompt_ids)
    if length == 0:
        raise ValueError("The prompt is empty: a policy needs at least one token to continue")
    room = context_length - length
    if room < 1:
        raise ValueError(f"A prompt of {length} tokens leaves no room in a context of {context_length}")
    cap = sampling.max_new_tokens
    if request.max_new_tokens is not None:
        if request.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, got {request.max_new_tokens}")
        cap = min(cap, request.max_new_tokens)
    return (cap, Finish.LENGTH) if cap <= room else (room, Finish.CONTEXT)
