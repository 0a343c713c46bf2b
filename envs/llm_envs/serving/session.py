"""One episode's requests: what each may still sample, and which replies count.

A reply counts once it has been written to its client. It stops counting if the write fails, or if the client
retries the request, and counts again if a later history shows that the client had it after all.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from llm_data.chat.messages import Message
from llm_data.record.fields import Finish
from llm_envs.environments.branches import Branch
from llm_envs.environments.dialogue import BranchingDialogue, Draw
from llm_envs.environments.env import Limits
from llm_envs.hashing import stable_hash
from llm_envs.serving.choices import as_message, client_calls, to_choice
from llm_envs.serving.contexts import Context, Contexts
from llm_envs.serving.history import Node
from llm_envs.serving.protocol import Cause, ChatReply, ChatRequest, Choice, ContextFull, Refusal
from llm_envs.serving.rules import Rules
from llm_envs.threads.calling import describe, together


class Session:
    """An ``Account`` whose replies come from branches of ``dialogue``, which is not yet open."""

    def __init__(self, dialogue: BranchingDialogue, limits: Limits, rules: Rules, salt: int = 0) -> None:
        self.model = str(getattr(dialogue.tokenizer, "name_or_path", "") or "policy")
        self.context_length, self.ignore_fields = dialogue.context_length, rules.ignore_fields
        self._dialogue, self._limits, self._rules = dialogue, limits, rules
        self.contexts = Contexts(dialogue, rules, salt)
        self._exchanges: list[_Exchange] = []
        self._histories: dict[str, list[Message]] = {}
        # Under a limit on tokens, replies are sampled one at a time, so that together they keep to it.
        self._budget = asyncio.Lock() if limits.tokens else contextlib.nullcontext()
        self._last_active, self._is_closed = time.monotonic(), False
        self._first_loss: float | None = None
        self.undelivered_seconds = 0.0
        """For how long every reply has been lost: the time from the first such loss to the latest."""
        self.stopped: asyncio.Future[Finish | Exception] = asyncio.get_running_loop().create_future()
        """The limit that ended the episode, or the policy's error."""
        self.check: Callable[[], None] = lambda: None
        """Called on each request. A ``RuntimeError`` from it stops the run."""
        self.is_full = False
        """Whether the latest request was too long for the context."""

    @property
    def idle_seconds(self) -> float:
        """For how long nothing has been sampled."""
        is_sampling = any(exchange.task and not exchange.task.done() for exchange in self._exchanges)
        return 0.0 if is_sampling else time.monotonic() - self._last_active

    def accept(self, request: ChatRequest) -> "_Exchange":
        self._check_open()
        try:
            self.check()
        except RuntimeError as error:
            raise self._fail(error) from None
        self.is_full = False
        try:
            context = self.contexts.of(request)
            if (length := context.dialogue.prompt_length) >= self.context_length:
                raise ContextFull(length, self.context_length)
        except ContextFull:
            self.is_full = True
            raise
        if request.is_retry:
            self._supersede(context.digest)
        turns = self._limits.turns
        if turns and request.n + sum(exchange.turns for exchange in self._exchanges) > turns:
            raise self._stop(Finish.TURNS, f"{turns} replies")
        self._tokens_left()
        taken = {
            n for e in self._exchanges if e.context.digest == context.digest and e.turns for n in e.draws
        }
        draws = list(itertools.islice((n for n in itertools.count() if n not in taken), request.n))
        reply = ChatReply(
            secrets.token_hex(12), int(time.time()), request.model, length, self._dialogue.tokenizer
        )
        changes = self._rules.sampling_changes(request, self._dialogue.sampling)
        self._exchanges.append(_Exchange(self, request, context, changes, draws, reply))
        self._last_active = time.monotonic()
        return self._exchanges[-1]

    def count_tokens(self, request: ChatRequest) -> int:
        return self.contexts.of(request).dialogue.prompt_length

    def recall(self, reply_id: str) -> list[Message] | None:
        return self._histories.get(reply_id)

    def has_asked(self, request: ChatRequest) -> bool:
        """Whether this opening request is all that the session has seen."""
        return all(exchange.context.asked == request.messages for exchange in self._exchanges)

    def close(self) -> list[Branch]:
        """Stop sampling, and give the replies that count, in the order in which they were delivered."""
        self._is_closed = True
        delivered = sorted(self._exchanges, key=lambda exchange: exchange.delivered_at)
        # Rewards see the last reply, so put each request's first choice after its others.
        nodes = [node for exchange in delivered for node in reversed(exchange.nodes)]
        for exchange in delivered:
            if exchange.task is not None:
                exchange.task.cancel()
        self.contexts.clear()
        self._exchanges, self._histories = [], {}
        return [node.branch for node in nodes if node.branch and not node.is_lost]

    def _check_open(self) -> None:
        if self._is_closed:
            raise Refusal(Cause.KEY, "The episode has ended.")

    def _note_loss(self) -> None:
        self._first_loss = self._first_loss or time.monotonic()
        self.undelivered_seconds = time.monotonic() - self._first_loss

    def _supersede(self, request_digest: int) -> None:
        """A retry means that an earlier attempt was lost. Unless we saw which, assume the latest."""
        attempts = [e for e in self._exchanges if e.context.digest == request_digest and not e.is_retried]
        suspects = [e for e in attempts if not e.turns]
        suspects = suspects or [e for e in attempts if not any(node.children for node in e.nodes)]
        if suspects:
            suspects[-1].is_retried = True
            suspects[-1].abandon()

    def _tokens_left(self) -> int | None:
        if (limit := self._limits.tokens) is None:
            return None
        if (left := limit - sum(exchange.tokens for exchange in self._exchanges if exchange.turns)) < 1:
            raise self._stop(Finish.LENGTH, f"{limit} sampled tokens")
        return left

    def _stop(self, finish: Finish, limit: str) -> Refusal:
        if not self.stopped.done():
            self.stopped.set_result(finish)
        return Refusal(Cause.LIMIT, f"The episode has reached its limit of {limit}.")

    def _fail(self, error: Exception) -> Refusal:
        if not self.stopped.done():
            self.stopped.set_result(error)
        return Refusal(Cause.SERVER, f"Sampling failed ({describe(error)}).")


@dataclass(eq=False)
class _Exchange:
    session: Session
    request: ChatRequest
    context: Context
    changes: dict[str, Any]
    draws: list[int]
    """For each choice, which sample of this context it is. A lost reply's number is used again."""
    reply: ChatReply
    nodes: list[Node] = field(default_factory=list)
    task: "asyncio.Future[list[tuple[Choice, Node]]] | None" = None
    tokens: int = 0
    delivered_at: float = 0.0
    is_abandoned: bool = False
    is_retried: bool = False

    @property
    def turns(self) -> int:
        """How many of its replies count, or may yet."""
        return sum(not node.is_lost for node in self.nodes) if self.is_abandoned else len(self.draws)

    async def sample(self) -> None:
        self._check_wanted()
        self.task = asyncio.ensure_future(self._sample_all())
        try:
            await asyncio.wait([self.task])
        finally:
            self.task.cancel()
            self.session._last_active = time.monotonic()
        error = None if self.task.cancelled() else self.task.exception()
        self._check_wanted()
        if isinstance(error, Exception) and not isinstance(error, Refusal):
            raise self.session._fail(error)
        self.reply.choices = [choice for choice, _ in self.task.result()]

    def deliver(self) -> None:
        assert self.task is not None
        self.nodes = [node for _, node in self.task.result()]
        self.context.parent.children += self.nodes
        self.delivered_at = time.monotonic()
        self.session._first_loss, self.session.undelivered_seconds = None, 0.0
        if self.request.history is not None:
            history = self.request.history[: -1 if self.context.prefill else None]
            self.session._histories[self.reply.id] = [*history, self.nodes[0].message]
        self.request = ChatRequest(messages=[])  # Free its history, which the nodes now hold.

    def abandon(self) -> None:
        self.is_abandoned = True
        self.session._note_loss()
        for node in self.nodes:
            node.is_lost = not node.children
        if self.task is not None:
            self.task.cancel()

    def _check_wanted(self) -> None:
        self.session._check_open()
        if self.is_abandoned:
            raise Refusal(Cause.BUSY, "A retry of this request has taken its place.")

    async def _sample_all(self) -> list[tuple[Choice, Node]]:
        if len(self.draws) == 1:  # A further task would cost three more turns of the event loop.
            return [await self._sample(self.draws[0])]
        return await together(map(self._sample, self.draws))

    async def _sample(self, draw: int) -> tuple[Choice, Node]:
        session, request, context = self.session, self.request, self.context
        stream = f"{context.digest} {draw}"
        seed = request.sampling.get("seed") if session._rules.agent_sampling else None
        async with session._budget:
            cap = min(filter(None, [request.max_tokens, session._tokens_left()]), default=None)
            own_seed = None if seed is None else stable_hash(seed, self.draws.index(draw))
            dialogue = context.dialogue.branch(Draw(stream, cap, self.changes, own_seed))
            finish = await dialogue.sample()
            sampled = dialogue.replies[-1] if dialogue.replies else None
            self.tokens += len(sampled.ids) if sampled else 0
        try:
            message, index = dialogue.add_reply()
        except Exception as error:  # A user's parser may raise anything. Fail only this request.
            raise Refusal(Cause.SERVER, f"The reply could not be read ({describe(error)}).") from error
        choice = to_choice(message, request, context.prefill, sampled, stream)
        choice.finish = finish or Finish.CONTEXT
        delivered, parent = as_message(choice, context.prefill), context.parent
        call_ids = [str(call["id"]) for call in client_calls(message, request)]
        branch = Branch(dialogue, parent.branch, index, choice.finish)
        after = stable_hash(
            ascii([delivered["content"], [call[1:] for call in choice.calls]]), seed=context.digest
        )
        return choice, Node(after, parent, branch, context.asked, delivered, call_ids)
