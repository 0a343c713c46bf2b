"""What every policy promises: token ids go in, and ids come out with their log-probs and versions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from llm_data.record.fields import Finish
from llm_envs.policies.weights import Weights


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities.

    Attributes:
        temperature: divides the logits; 0 is greedy.
        top_k: only this many likeliest tokens count; 0 is off.
        top_p: only the fewest likeliest tokens that hold this much probability count; 1 is off.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True, slots=True)
class Request:
    """One reply to sample.

    Attributes:
        prompt_ids: the whole context, with room left for a token. It must not change until the reply arrives.
        seed: decides the reply's random stream. It is in ``[0, 2**63)``, and new for each turn.
        max_new_tokens: lowers the policy's own cap for this reply. A collector always sets it, to what the
            context and the environment's limits leave.
    """

    prompt_ids: Sequence[int]
    seed: int
    _: KW_ONLY
    max_new_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """What was sampled. The three lists line up, and hold at least one token.

    Attributes:
        ids: exactly the sampled tokens, a stop token included.
        log_probs: of each token, given those before it.
        versions: of the weights that sampled each token.
        finish: ``Finish.STOP``, ``LENGTH`` (the token cap) or ``CONTEXT`` (the context is full).
        sampled_from: becomes the row's ``temperature``, ``top_k`` and ``top_p``.
        log_probs_of: what ``log_probs`` reflect, which becomes the row's ``log_prob_*``. Its temperature is
            never 0.
    """

    ids: list[int]
    log_probs: list[float]
    versions: list[int]
    _: KW_ONLY
    finish: Finish
    sampled_from: Distribution
    log_probs_of: Distribution


class Policy(Protocol):
    """Anything that continues token ids. A class needs these members, and need not inherit from this one.

    A reply depends on the prompt, the seed and the weights, and not on what else is being generated. The
    async methods are called from one event loop at a time, which they must not block.
    """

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
        """Sample the reply to ``request``. Many calls run at once, and cancelling one disturbs no other."""

    async def update_weights(self, weights: Weights, version: int) -> None:
        """Sample from ``weights`` from now on, in replies that are under way too, and drop every cache.

        Args:
            weights: a model, its state dict, or a folder written by ``save_pretrained``. If ``snapshot`` was
                ever called, the caller may change them again as soon as this returns.
            version: what the tokens that they sample carry.
        """

    def snapshot(self) -> None:
        """Stop sharing memory with the trainer's model, for good. A policy that shares none does nothing."""
