"""A conversation that grows a turn at a time, and keeps the ids that were sampled.

1. The prompt's text is what the tokenizer's own template renders, unless the transcript only appends.
2. Where that text extends the text so far, only the new part is tokenised. Where it does not, the episode
   continues in a new row, which reuses the ids of everything before the first difference.
3. Each reply is trained in exactly one row, after exactly the ids that it was sampled from.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import nan
from typing import Any, NamedTuple, Self

from llm_data.chat.layout import Piece, Rendering, Sample, Span, cut_pieces
from llm_data.chat.messages import Message, Schema, clone, copy_messages
from llm_data.chat.parsing import Parser, parser_for
from llm_data.chat.reasoning import opened_by
from llm_data.chat.replies import ReplyReader, pair_results, stand_in, text_after_stand_in
from llm_data.chat.rows import EpisodeRows, join_episodes, new_id
from llm_data.chat.template import ChatTemplateError, NoToolsError, template_for, tool_schemas
from llm_data.record.fields import Finish, Role
from llm_data.record.trajectories import Trajectories


class _Prompt(NamedTuple):
    pieces: tuple[Piece, ...]
    extends: bool
    """Whether it continues the row of the previous reply."""
    opened: str
    """The reasoning tag that the template has opened for the model."""
    prefill: str


class _Turn(NamedTuple):
    prompt: _Prompt
    reply: Piece
    stop: str
    """The marker with which the reply ended, if any."""
    messages: tuple[Message, ...]
    """The conversation as it was when the model was asked."""


class Transcript:
    """One episode's conversation, as messages and as token ids.

    Args:
        tokenizer: a transformers tokenizer with a chat template.
        messages: the opening messages. A last one from the assistant is a prefill, which the model continues.
        tools: JSON schemas, or typed functions with docstrings.
        append_only: never rewrite earlier turns, so that the episode stays one row. The prompt may then
            differ from what the template would render, for instance by keeping old reasoning.
        template_options: variables for the template, such as ``enable_thinking``, or a ``chat_template``.
        stop_ids: tokens that end a reply, beside the template's own. Ids after the first are padding.
        parser: turns the text of a reply into a message. By default the tokenizer's, or ``parse_reply``.

    Raises:
        ChatTemplateError: the template refuses a message, or would drop it.
    """

    group_id: int
    """The episode's group, which is new for each transcript and shared by its branches. It may be set."""

    def __init__(
        self,
        tokenizer: Any,
        messages: Iterable[Mapping[str, Any]],
        tools: Sequence[Schema | Callable[..., Any]] | None = None,
        *,
        append_only: bool = False,
        template_options: Mapping[str, Any] | None = None,
        stop_ids: Iterable[int] = (),
        parser: Parser | None = None,
    ) -> None:
        self._tools = tool_schemas(tools)
        self._template = template_for(tokenizer, self._tools, template_options)
        self._reader = ReplyReader(
            self._template, parser or parser_for(tokenizer), self._tools, frozenset(map(int, stop_ids))
        )
        self._append_only = append_only
        self._episode_id, self._parent_id, self.group_id = new_id(), -1, new_id()
        # All of the state is immutable, so a branch shares it.
        self._messages: tuple[Message, ...] = ()
        self._prepared: tuple[Message, ...] = ()
        self._turns: tuple[_Turn, ...] = ()
        self._prompt: _Prompt | None = None
        self.add_messages(messages)
        if self._tools and not self._template.shows_tools:
            problem = "never shows the model its tools. Describe them in the system message."
            warnings.warn(str(self._template.error(problem)), stacklevel=2)

    def __len__(self) -> int:
        """How many messages there are."""
        return len(self._messages)

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation."""
        return list(map(clone, self._messages))

    @property
    def prompt_ids(self) -> list[int]:
        """What to give the model for its next reply."""
        ids: list[int] = []
        for piece in self._current_prompt().pieces:
            ids += piece.ids
        return ids

    def add_messages(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Add what the model did not write. After an error, the transcript is as it was.

        Args:
            messages: user turns and tool results. A last message from the assistant is a prefill.
        """
        added = copy_messages(messages)
        if not added and not self._messages:
            raise ValueError("A transcript needs at least one message to start from")
        prepared = (*self._prepared, *map(self._template.prepare, added))
        if self._turns and self._template.needs_call_field:
            prepared = pair_results(prepared, self._turns[-1].reply.message)
        try:
            self._prompt = self._next_prompt(prepared)
        except ChatTemplateError as error:
            if any(message["role"] == "tool" for message in added) and not self._template.shows_results:
                problem = "drops or refuses tool results. Use one with tools, or send them as user messages."
                raise NoToolsError(self._template.error(problem)) from error
            raise
        self._messages, self._prepared = (*self._messages, *added), prepared

    def add_reply(
        self,
        ids: Sequence[int],
        log_probs: Sequence[float] | None = None,
        *,
        version: Sequence[int] | int = -1,
        finish: Finish | None = None,
    ) -> Message:
        """Add what the model sampled from ``prompt_ids``, and get it back as a message.

        Args:
            ids: the sampled ids, stop token included.
            log_probs: one for each id. Without them, they are recorded as absent.
            version: the policy's version, for the whole reply or one for each id. -1 is unknown.
            finish: why the reply ended. By default STOP if it ends in a stop token, and LENGTH if not.
        """
        prompt = self._current_prompt()
        ids, sample = self._reader.check(ids, log_probs, version)
        history = self._messages[:-1] if self._ends_in_prefill(self._prepared) else self._messages
        text, stop = self._reader.decode(ids, prompt.pieces[-1], finish)
        message, prepared = self._reader.read(prompt.opened, prompt.prefill + text, len(history))
        if finish is None:
            if self._reader.looks_padded(ids):
                advice = "Cut it after its stop token, or give the transcript stop_ids."
                warnings.warn(f"The reply seems to end in padding, which is trained. {advice}", stacklevel=2)
            finish = Finish.STOP if stop or ids[-1] in self._reader.stop_ids else Finish.LENGTH
        reply = Piece(text + stop, ids, len(history), Role.ASSISTANT, Sample(*sample, finish))
        self._turns = (*self._turns, _Turn(prompt, reply, stop, self._messages))
        self._messages, self._prepared = (*history, message), (*self._prepared[: len(history)], prepared)
        self._prompt = None
        return clone(message)

    def branch(self, turn: int | None = None) -> Self:
        """A new episode of the same group, with this one as its parent. It trains the replies it inherits.

        Args:
            turn: go back to just before this reply, counted from 0. By default, branch from the present.
        """
        child = object.__new__(type(self))
        vars(child).update(vars(self))
        child._episode_id, child._parent_id = new_id(), self._episode_id
        if turn is not None:
            if not -len(self._turns) <= turn < len(self._turns):
                raise IndexError(f"There is no reply {turn} to branch from: there are {len(self._turns)}")
            child._prompt, reply, _, child._messages = self._turns[turn]
            prefill = map(self._template.prepare, child._messages[reply.message :])
            child._turns, child._prepared = self._turns[:turn], (*self._prepared[: reply.message], *prefill)
        return child

    def finish(
        self,
        reward: float | None = None,
        *,
        turn_rewards: Sequence[float | None] = (),
        finish: Finish | None = None,
        info: Any = None,
    ) -> Trajectories:
        """The episode's rows, which end with its last reply. The transcript can still be continued.

        Args:
            reward: the episode's. None leaves it unscored.
            turn_rewards: one for each reply, or none at all.
            finish: why the episode ended. By default, as its last reply did.
            info: a string or a JSON value, for ``batch.info``.
        """
        episode = episode_rows(self, turn_rewards)
        episode.fields["reward"] = nan if reward is None else float(reward)
        if finish is not None:
            episode.fields["finish"] = finish
        episode.info = info
        batch = join_episodes([episode])
        batch.validate()
        return batch

    def _current_prompt(self) -> _Prompt:
        if self._prompt is None:
            self._prompt = self._next_prompt(self._prepared)
        return self._prompt

    def _ends_in_prefill(self, prepared: Sequence[Message]) -> bool:
        is_reply = bool(self._turns) and self._turns[-1].reply.message == len(prepared) - 1
        return prepared[-1]["role"] == "assistant" and "tool_calls" not in prepared[-1] and not is_reply

    def _next_prompt(self, prepared: Sequence[Message]) -> _Prompt:
        messages = list(prepared)
        prefill = messages.pop() if self._ends_in_prefill(prepared) else None
        last = self._turns[-1] if self._turns else None
        row = (*last.prompt.pieces, last.reply) if last else ()
        fresh = last.reply.message + 1 if last else 0
        if last and self._append_only:
            messages[fresh - 1] = stand_in(messages[fresh - 1])
        text = self._template.render(messages, self._tools, prompt=True)
        if last and self._append_only:
            kept, start = row, text_after_stand_in(self._template, text, messages[fresh - 1], last.stop)
        else:
            kept, start = _matching(row, text)
        extends = bool(row) and len(kept) == len(row)
        first = fresh if extends else 1 + max((piece.message for piece in kept), default=-1)
        spans = Rendering(self._template, messages, self._tools, True, text).spans(start, first, fresh, {})
        spans = [Span(span.start - start, span.stop - start, span.message, span.role) for span in spans]
        opened = opened_by(text)
        begun = self._reader.prefill_text(prefill, opened) if prefill else ""
        previous = next((piece.ids[-1] for piece in reversed(kept) if piece.ids), None)
        pieces = cut_pieces(self._template.codec, text[start:] + begun, spans, previous)
        if not extends:  # the earlier replies have been trained in their own row
            kept = tuple(piece._replace(sample=None) if piece.sample else piece for piece in kept)
        return _Prompt((*kept, *pieces), extends, opened, begun)


def episode_rows(transcript: Transcript, turn_rewards: Sequence[float | None] = ()) -> EpisodeRows:
    """What ``Transcript.finish`` makes its batch from, for joining many episodes at once."""
    turns = transcript._turns
    if len(turn_rewards) not in (0, len(turns)):
        raise ValueError(f"Got {len(turn_rewards)} turn rewards for {len(turns)} replies")
    rows: list[Sequence[Piece]] = []
    for turn in turns:
        if turn.prompt.extends:
            rows.pop()
        rows.append((*turn.prompt.pieces, turn.reply))
    last = turns[-1].reply.sample if turns else None
    fields = {
        "episode_id": transcript._episode_id,
        "parent_id": transcript._parent_id,
        "group_id": transcript.group_id,
        "finish": last.finish if last else Finish.UNKNOWN,
    }
    pairs = zip(turns, turn_rewards, strict=False)
    rewards = {turn.reply.message: float(reward) for turn, reward in pairs if reward is not None}
    return EpisodeRows(rows or [transcript._current_prompt().pieces], fields, rewards)


def _matching(row: tuple[Piece, ...], text: str) -> tuple[tuple[Piece, ...], int]:
    """The pieces with which ``text`` starts, and where they end."""
    position = 0
    for count, piece in enumerate(row):
        if not text.startswith(piece.text, position):
            return row[:count], position
        position += len(piece.text)
    return row, position
