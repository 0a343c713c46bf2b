"""Playing one group of episodes against a policy. The collectors only schedule this.

A fault in users' code (an episode or a reward) or in a reply costs one episode, which is left unscored. A
fault of the set-up (the policy, or a template without tools) would spoil every episode, so it is raised.
"""

import asyncio
import logging
from collections.abc import Sequence
from math import inf, nan
from typing import Any

from llm_data.chat.layout import Piece
from llm_data.chat.messages import Message, plain
from llm_data.chat.rows import EpisodeRows, join_episodes, new_id
from llm_data.chat.template import NoToolsError
from llm_data.chat.transcript import Transcript, episode_rows
from llm_data.record.fields import Finish
from llm_data.record.trajectories import Trajectories
from llm_data.timing import stage
from llm_envs.environments.env import Env
from llm_envs.environments.prompts import copy_prompt, prompt_id
from llm_envs.environments.protocol import Prompt, opening_messages, unpack_step
from llm_envs.hashing import stable_hash
from llm_envs.policies.protocol import Policy, Reply, Request
from llm_envs.rewards.rubric import EPISODE, STEP, Outcome
from llm_envs.threads.calling import call, describe, together

_log = logging.getLogger(__name__)


async def play_group(env: Env, policy: Policy, position: int, seeds: Sequence[int]) -> Trajectories:
    """Play the prompt at ``position`` once for each seed, all at once, and score the episodes."""
    if not seeds:
        raise ValueError("A group needs at least one seed")
    openings = _Openings(env, policy)
    plays = [_Play(env, policy, copy_prompt(env.prompts[position], seeds[0]), seed) for seed in seeds]
    await together(play.run(openings) for play in plays)
    if all(play.transcript is None and play.outcome.errors for play in plays):
        cause = plays[0].outcome.errors[EPISODE]
        raise RuntimeError(f"No episode could start on prompt {position} ({describe(cause)})") from cause
    if env._rubric.per_group:
        with stage("reward"):
            await env._rubric.score_group([play.outcome for play in plays])
    group = {"prompt_id": prompt_id(env.prompts[position]), "group_id": new_id(), "group_size": len(seeds)}
    for play in plays:
        for name, error in play.outcome.errors.items():
            _count_failure(env, name, error)
    return join_episodes([play.rows(group) for play in plays])


def _count_failure(env: Env, name: str, error: BaseException) -> None:
    """Count a failure, and log the 1st, 10th, 100th and so on, the first with its traceback."""
    env.failures[name] += 1
    count = env.failures[name]
    if str(count).rstrip("0") == "1":
        message = "%r failed, which leaves an episode unscored (%d so far). %s"
        _log.warning(message, name, count, describe(error), exc_info=error if count == 1 else None)


class _Openings:
    """Renders and tokenises a group's opening once, for all the episodes that share it."""

    def __init__(self, env: Env, policy: Policy) -> None:
        self._options, self._tokenizer = env._transcript_options, policy.tokenizer
        self._seen: list[tuple[list[Message], Any, Transcript]] = []

    def start(self, messages: list[Message], tools: Any) -> Transcript:
        for seen_messages, seen_tools, transcript in self._seen:
            if seen_messages == messages and seen_tools == tools:
                return transcript.branch()
        self._seen.append((messages, tools, Transcript(self._tokenizer, messages, tools, **self._options)))
        return self._seen[-1][2].branch()


class _EpisodeFailed(Exception):
    """Holds an error that is the episode's own."""


class _Blame:
    """A block whose errors are the episode's own: those of users' code, and replies that cannot be used."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, NoToolsError):
            raise _EpisodeFailed(error)


class _Play:
    """One episode under way."""

    def __init__(self, env: Env, policy: Policy, prompt: Prompt, seed: int) -> None:
        self._env, self._policy, self._prompt, self._seed = env, policy, prompt, seed
        self._context = min(policy.context_length, env.limits.context or policy.context_length)
        self._sampled = self._room = 0
        self._last: Reply | None = None
        self._finish = Finish.UNKNOWN
        self.transcript: Transcript | None = None
        self.outcome = Outcome(prompt.info)

    async def run(self, openings: _Openings) -> None:
        episode = self._env._episode()
        deadline = asyncio.timeout(self._env.limits.seconds)
        try:
            async with deadline:
                self._finish = await self._converse(episode, openings)
        except _EpisodeFailed as failure:
            self._finish, self.outcome.errors[EPISODE] = Finish.ERROR, failure.args[0]
        except TimeoutError:
            if not deadline.expired():
                raise
            self._finish = Finish.TIME
        finally:
            await self._close(episode)
        if (
            self._env._rubric
            and self.transcript is not None
            and self.outcome.replies
            and not self.outcome.errors
        ):
            self.outcome.messages = self.transcript.messages[: self.outcome.replies[-1] + 1]
            with stage("reward"):
                await self._env._rubric.score_episode(self.outcome)

    async def _converse(self, episode: Any, openings: _Openings) -> Finish:
        limits, outcome = self._env.limits, self.outcome
        with _Blame(), stage("env"):
            messages = opening_messages(await call(episode.reset, self._prompt))
        tools = getattr(episode, "tools", None) or self._prompt.tools
        self.transcript = transcript = openings.start(messages, tools)
        while len(prompt_ids := transcript.prompt_ids) < self._context:
            self._last = reply = await self._generate(prompt_ids)
            why = self._why(reply)
            with _Blame(), stage("env"):
                message = transcript.add_reply(reply.ids, reply.log_probs, version=reply.versions, finish=why)
                outcome.add_turn(len(transcript) - 1)
                messages, reward, done = unpack_step(await call(episode.step, message))
                outcome.add(STEP, reward, turn=-1)
                if done:
                    return why
                if self._sampled >= (limits.tokens or inf):
                    return Finish.LENGTH
                if len(outcome.replies) == limits.turns:
                    return Finish.TURNS
                transcript.add_messages(messages)
        return Finish.CONTEXT

    async def _generate(self, prompt_ids: list[int]) -> Reply:
        self._room = self._context - len(prompt_ids)
        cap = min(self._room, (self._env.limits.tokens or self._room + self._sampled) - self._sampled)
        seed = stable_hash(f"turn {len(self.outcome.replies)}", seed=self._seed)
        with stage("generate") as span:
            reply = await self._policy.generate(Request(prompt_ids, seed, max_new_tokens=cap))
            span.tokens = len(reply.ids)
        self._sampled += len(reply.ids)
        return reply

    def _why(self, reply: Reply) -> Finish:
        """The policy knows the room in the context only as a cap on tokens."""
        return (
            Finish.CONTEXT if reply.finish is Finish.LENGTH and len(reply.ids) >= self._room else reply.finish
        )

    async def _close(self, episode: Any) -> None:
        if hasattr(episode, "close"):
            try:
                await call(episode.close)
            except Exception as error:
                self.outcome.errors.setdefault(EPISODE, error)

    def rows(self, group: dict[str, Any]) -> EpisodeRows:
        outcome = self.outcome
        if self.transcript is None:  # it keeps its place in the group, with a row that has nothing to train
            rows = EpisodeRows(
                [[Piece("", [self._policy.tokenizer.eos_token_id or 0])]], {"episode_id": new_id()}
            )
        else:
            rows = episode_rows(self.transcript, () if outcome.errors else outcome.turn_rewards)
        if self._last is None:
            rows.rows = [_clipped(rows.rows[0], self._context)]
        else:
            rows.fields |= vars(self._last.sampled_from)
            rows.fields |= {
                f"log_prob_{name}": value for name, value in vars(self._last.log_probs_of).items()
            }
        reward = nan if outcome.total is None or outcome.errors else outcome.total
        rows.fields |= group | {"parent_id": -1, "finish": self._finish, "reward": reward}
        rows.info = plain(outcome.info) if outcome.info else {}
        if self._env._rubric.shows_parts(outcome):
            rows.info["reward_parts"] = outcome.parts
        if outcome.errors:
            rows.info["errors"] = {name: describe(error) for name, error in outcome.errors.items()}
        return rows


def _clipped(pieces: Sequence[Piece], room: int) -> list[Piece]:
    """A prompt that got no reply, cut so that it fits wherever the other rows do."""
    clipped = []
    for piece in pieces:
        if room > 0:
            clipped.append(piece._replace(ids=piece.ids[:room]))
        room -= len(piece.ids)
    return clipped
