"""The model's side of an episode: the conversation so far, and where its next reply comes from."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, Protocol, Self

from llm_data.chat.messages import Message
from llm_data.chat.transcript import Transcript
from llm_data.record.fields import Finish
from llm_data.timing import stage
from llm_envs.environments.env import Limits
from llm_envs.hashing import stable_hash
from llm_envs.policies.protocol import Policy, Reply, Request, Sampling
from llm_envs.policies.sampling import distribution_of


class Draw(NamedTuple):
    """How a branch samples its reply."""

    stream: str
    """With the episode's seed, it decides the random stream."""
    max_tokens: int | None
    changes: Mapping[str, Any]
    """To the run's ``Sampling``."""
    seed: int | None
    """Decides the random stream alone."""


class Dialogue(Protocol):
    """What the episode loop talks to.

    An error from ``open`` or ``sample`` is raised, because it would spoil every episode. One from
    ``add_reply`` or ``add_messages`` costs only this episode.
    """

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation."""

    @property
    def out_of_tokens(self) -> bool:
        """Whether the episode has sampled all that ``Limits.tokens`` allows."""

    def open(self, messages: list[Message], tools: Any) -> None:
        """Start from the episode's opening."""

    async def sample(self) -> Finish | None:
        """Get the next reply, and say why it ended. None means that the context has no room for one."""

    def add_reply(self) -> tuple[Message, int]:
        """Add the reply that ``sample`` got, and give it with its index among the messages."""

    def add_messages(self, messages: list[Message]) -> None:
        """Add the episode's answer to the reply."""


class BranchingDialogue(Dialogue, Protocol):
    """What an agent's episode talks to. Each reply is sampled on a branch, since any may be continued."""

    context_length: int

    @property
    def tokenizer(self) -> Any:
        """The policy's. A check may have none."""

    @property
    def sampling(self) -> Sampling | None:
        """The run's settings, if they are known."""

    @property
    def template_options(self) -> Mapping[str, Any]:
        """Those that the environment has set."""

    @property
    def prompt_length(self) -> int:
        """In tokens."""

    @property
    def replies(self) -> list[Reply]:
        """Those that a policy has sampled on this branch."""

    def open(self, messages: list[Message], tools: Any, options: Mapping[str, Any] | None = None) -> None:
        """Start a conversation. Without ``options`` for the template, the group's episodes share it."""

    def branch(self, draw: Draw | None = None) -> Self:
        """A copy that goes on by itself, and samples as ``draw`` says."""


class Openings:
    """Renders and tokenises a group's opening once, for all the episodes that share it."""

    def __init__(self, options: Mapping[str, Any], policy: Policy) -> None:
        self._options, self._tokenizer = options, getattr(policy, "processor", None) or policy.tokenizer
        self.template_options: Mapping[str, Any] = options.get("template_options") or {}
        self._seen: list[tuple[list[Message], Any, Transcript]] = []

    def start(self, messages: list[Message], tools: Any) -> Transcript:
        for seen_messages, seen_tools, transcript in self._seen:
            if seen_messages == messages and seen_tools == tools:
                return transcript.branch()
        self._seen.append((messages, tools, Transcript(self._tokenizer, messages, tools, **self._options)))
        return self._seen[-1][2].branch()

    def start_apart(self, messages: list[Message], tools: Any, options: Mapping[str, Any]) -> Transcript:
        """A conversation that no other episode is likely to start with."""
        merged = {**self._options, "template_options": {**options, **self.template_options}}
        return Transcript(self._tokenizer, messages, tools, **merged)


class PolicyDialogue:
    """A policy samples the replies, and a transcript keeps their ids."""

    transcript: Transcript
    """Set by ``open``."""

    def __init__(
        self, limits: Limits, policy: Policy, openings: Openings, seed: int, sampling: Sampling | None
    ) -> None:
        self._policy, self._openings, self._seed, self._sampling = policy, openings, seed, sampling
        self._own = seed, sampling  # What a branch samples with is not handed on to its own branches.
        self._tokens_left = limits.tokens or inf
        self.context_length = min(policy.context_length, limits.context or policy.context_length)
        self.is_open = self.out_of_tokens = False
        self.replies: list[Reply] = []
        """As the policy gave them, in order."""

    @property
    def messages(self) -> list[Message]:
        return self.transcript.messages

    @property
    def tokenizer(self) -> Any:
        return self._policy.tokenizer

    @property
    def sampling(self) -> Sampling | None:
        own = self._sampling or getattr(self._policy, "sampling", None)
        return own if isinstance(own, Sampling) else None

    @property
    def template_options(self) -> Mapping[str, Any]:
        return self._openings.template_options

    @property
    def prompt_length(self) -> int:
        return sum([len(piece.ids) for piece in self.transcript._current_prompt().pieces])

    def open(self, messages: list[Message], tools: Any, options: Mapping[str, Any] | None = None) -> None:
        if options is None:
            self.transcript = self._openings.start(messages, tools)
        else:
            self.transcript = self._openings.start_apart(messages, tools, options)
        self.is_open = True

    def branch(self, draw: Draw | None = None) -> Self:
        child = copy.copy(self)
        child.replies, child._seed, child._sampling = [], self._own[0], self._own[1]
        if self.is_open:
            child.transcript = self.transcript.branch()
        if draw is not None:
            child._seed = stable_hash(draw.stream, seed=child._seed) if draw.seed is None else draw.seed
            child._tokens_left = draw.max_tokens or inf
            if draw.changes and child.sampling:
                child._sampling = replace(child.sampling, **draw.changes)
        return child

    async def sample(self) -> Finish | None:
        prompt_ids, sampling = self.transcript.prompt_ids, self._sampling
        if (room := self.context_length - len(prompt_ids)) < 1:
            return None
        seed = stable_hash(f"turn {len(self.replies)}", seed=self._seed)
        cap = int(min(room, self._tokens_left))
        images = self.transcript.prompt_images
        request = Request(prompt_ids, seed, max_new_tokens=cap, sampling=sampling, images=images)
        with stage("generate") as span:
            reply = await self._policy.generate(request)
            span.tokens = length = len(reply.ids)
        if sampling and (reply.sampled_from != distribution_of(sampling) or length > sampling.max_new_tokens):
            raise ValueError(
                f"{type(self._policy).__name__} ignores request.sampling, so it cannot be given sampling="
            )
        self.replies.append(reply)
        self._tokens_left -= length
        self.out_of_tokens = self._tokens_left <= 0
        # The policy knows the room in the context only as a cap, so it reports a full context as LENGTH.
        self._finish = Finish.CONTEXT if reply.finish == Finish.LENGTH and length >= room else reply.finish
        return self._finish

    def add_reply(self) -> tuple[Message, int]:
        reply, transcript = self.replies[-1], self.transcript
        message = transcript.add_reply(
            reply.ids,
            reply.log_probs,
            version=reply.versions,
            finish=self._finish,
            columns=reply.columns,
            prompt_columns=reply.prompt_columns,
        )
        return message, len(transcript) - 1

    def add_messages(self, messages: list[Message]) -> None:
        self.transcript.add_messages(messages)

    def sampling_fields(self) -> dict[str, float]:
        """The row fields that say how the last reply was sampled."""
        reply = self.replies[-1]
        reflected = reply.log_probs_of
        return vars(reply.sampled_from) | {
            "log_prob_temperature": reflected.temperature,
            "log_prob_top_k": reflected.top_k,
            "log_prob_top_p": reflected.top_p,
        }
