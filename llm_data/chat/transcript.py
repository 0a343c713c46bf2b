"""A conversation that grows a turn at a time, and keeps the ids that were sampled.

1. The prompt's text is what the tokenizer's own template renders, unless the transcript only appends.
2. Where that text extends the text so far, only the new part is tokenised. Where it does not, the episode
   continues in a new row, which reuses the ids of everything before the first difference.
3. Each reply is trained in exactly one row, of the transcript that it was added to, after exactly the ids
   that it was sampled from, with the same images and routes.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import nan
from typing import Any, Self

from llm_data.chat.images import Fetch
from llm_data.chat.messages import Message, Schema, clone, copy_messages, text_of, tool_schemas
from llm_data.chat.parsing import Parser, parser_for
from llm_data.chat.processor import tokenizer_of
from llm_data.chat.prompts import Prompter, RenderedPrompt, Turn, ends_in_prefill
from llm_data.chat.replies import ReplyReader, pair_results
from llm_data.chat.rows import EpisodeRows, join_episodes, new_id
from llm_data.chat.sampled_columns import conditions, prompt_patches, read_patches
from llm_data.chat.spans import Piece, SampledTokens, untrained
from llm_data.chat.template import ChatTemplateError, NoToolsError, template_for
from llm_data.record.fields import Finish, Role
from llm_data.record.images import PromptImage
from llm_data.record.trajectories import Trajectories


class Transcript:
    """One episode's conversation, as messages and as token ids.

    Args:
        tokenizer: a transformers tokenizer with a chat template, or a processor for messages with images.
        messages: the opening messages. A last one from the assistant is a prefill, which the model continues.
        tools: JSON schemas, or typed functions with docstrings.
        append_only: never rewrite earlier turns, so that the episode stays one row. The prompt may then
            differ from what the template would render, for instance by keeping old reasoning.
        template_options: variables for the template, such as ``enable_thinking``, or a ``chat_template``.
        stop_ids: tokens that end a reply, beside the template's own. Ids after the first are padding.
        parser: turns the text of a reply into a message. By default the tokenizer's, or ``parse_reply``.
        fetch: takes an image's remote URL and gives its bytes. Without it, such a URL is refused.

    Raises:
        ChatTemplateError: the template refuses a message, or would drop it.
        ImageError: an image is missing, damaged or too large.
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
        fetch: Fetch | None = None,
    ) -> None:
        schemas = tool_schemas(tools)
        self._template = template_for(tokenizer, schemas, template_options)
        self._prompter = Prompter(self._template, self._template.variables(schemas), append_only)
        self._fetch, stops = fetch, frozenset(map(int, stop_ids))
        parser = parser or parser_for(tokenizer_of(tokenizer))
        self._reader = ReplyReader(self._template, parser, schemas, stops)
        self._episode_id, self._parent_id, self.group_id = new_id(), -1, new_id()
        # All of the state is immutable, so a branch shares it.
        self._messages: tuple[Message, ...] = ()
        self._prepared: tuple[Message, ...] = ()  # the same messages, as the template reads them
        self._turns: tuple[Turn, ...] = ()
        self._inherited = 0  # how many of the turns belong to an ancestor, which trains them
        self._prompt: RenderedPrompt | None = None
        self.add_messages(messages)
        if schemas and not self._template.shows_tools and not names_all(self._messages, schemas):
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

    @property
    def prompt_images(self) -> tuple[PromptImage, ...]:
        """The images of that prompt, each with its span in ``prompt_ids`` and its file."""
        return tuple(self._current_prompt().images)

    def add_messages(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Add what the model did not write. After an error, the transcript is as it was.

        Args:
            messages: user turns and tool results. A last message from the assistant is a prefill.
        """
        added = copy_messages(messages)
        if not added and not self._messages:
            raise ValueError("A transcript needs at least one message to start from")
        extended = (*self._messages, *added)
        prepared = self._prepared
        for message in added:
            prepared += (self._template.prepare(message, len(prepared), self._fetch),)
        if self._turns and self._template.needs_call_field:
            prepared = pair_results(prepared, self._turns[-1].reply.message)
        try:
            self._prompt = self._prompter.prompt(extended[-1], prepared, self._last)
        except ChatTemplateError as error:
            if any(message["role"] == "tool" for message in added) and not self._template.shows_results:
                problem = "drops or refuses tool results. Use one with tools, or send them as user messages."
                raise NoToolsError(self._template.error(problem)) from error
            raise
        self._messages, self._prepared = extended, prepared

    def add_reply(
        self,
        ids: Sequence[int],
        log_probs: Sequence[float] | None = None,
        *,
        version: Sequence[int] | int = -1,
        finish: Finish | None = None,
        columns: Mapping[str, Any] | None = None,
        prompt_columns: Mapping[str, Any] | None = None,
    ) -> Message:
        """Add what the model sampled from ``prompt_ids``, and get it back as a message.

        Args:
            ids: the sampled ids, stop token included. Padding after it is dropped.
            log_probs: one for each id. Without them, they are recorded as absent.
            version: the policy's version, for the whole reply or one for each id. -1 is unknown.
            finish: why the reply ended. By default STOP if it ends in a stop token, and LENGTH if not.
            columns: further columns of the record by key, such as ``"support.ids"``, with an entry an id.
            prompt_columns: ``"tokens.routes"`` for each of ``prompt_ids``. If they differ from those of the
                row so far, the episode continues in a new row, unless the transcript only appends.
        """
        prompt, given = self._current_prompt(), ids
        ids, log_probs, version = self._reader.check(ids, log_probs, version, finish)
        history = self._messages[:-1] if ends_in_prefill(self._prepared, self._last) else self._messages
        text, stop = self._reader.decode(ids, prompt.pieces[-1], finish)
        content = prompt.prefill + text if prompt.prefill else text.removeprefix(self._template.reply_gap)
        message, prepared = self._reader.read(prompt.opened, content, len(history))
        if finish is None:
            finish = Finish.STOP if stop or ids[-1] in self._reader.stop_ids else Finish.LENGTH
        sample = SampledTokens(log_probs, version, finish)
        turn = Turn(
            prompt, Piece(text + stop, ids, len(history), Role.ASSISTANT, sample), stop, self._messages
        )
        if columns or prompt_columns or (self._turns and self._turns[-1].patches):
            turn = self._with_columns(turn, len(given), columns or {}, prompt_columns or {})
        self._turns = (*self._turns, turn)
        self._messages, self._prepared = (*history, message), (*self._prepared[: len(history)], prepared)
        self._prompt = None
        return clone(message)

    def branch(self, turn: int | None = None) -> Self:
        """A new episode of the same group, with this one as its parent.

        The replies that it inherits are context in its rows. Only the parent's rows train them.

        Args:
            turn: go back to just before this reply, counted from 0. By default, branch from the present.
        """
        child = object.__new__(type(self))
        vars(child).update(vars(self))
        child._episode_id, child._parent_id = new_id(), self._episode_id
        if turn is not None:
            if not -len(self._turns) <= turn < len(self._turns):
                raise IndexError(f"There is no reply {turn} to branch from: there are {len(self._turns)}")
            child._prompt, reply, _, child._messages, _ = self._turns[turn]
            prefill = map(self._template.prepare, child._messages[reply.message :])
            child._turns, child._prepared = self._turns[:turn], (*self._prepared[: reply.message], *prefill)
        child._inherited = len(child._turns)
        return child

    def finish(
        self,
        reward: float | None = None,
        *,
        turn_rewards: Sequence[float | None] = (),
        finish: Finish | None = None,
        info: Any = None,
        log_prob_temperature: float = 1.0,
    ) -> Trajectories:
        """The episode's rows, which end with its last reply. The transcript can still be continued.

        Args:
            reward: the episode's. None leaves it unscored.
            turn_rewards: one for each reply, or none at all. A branch may leave out those it inherits.
            finish: why the episode ended. By default, as its last reply did.
            info: a string or a JSON value, for ``batch.info``.
            log_prob_temperature: what the logits were divided by before the log-probs were taken.
        """
        episode = episode_rows(self, turn_rewards)
        episode.fields["reward"] = nan if reward is None else float(reward)
        episode.fields["log_prob_temperature"] = log_prob_temperature
        if finish is not None:
            episode.fields["finish"] = finish
        episode.info = info
        batch = join_episodes([episode])
        batch.validate()
        return batch

    @property
    def _last(self) -> Turn | None:
        return self._turns[-1] if self._turns else None

    def _with_columns(
        self, turn: Turn, sampled: int, columns: Mapping[str, Any], prompt_columns: Mapping[str, Any]
    ) -> Turn:
        """``turn`` with a sampler's columns. ``sampled`` is the reply's length with any padding."""
        prompt, reply = turn.prompt, turn.reply
        lengths = [len(piece.ids) for piece in prompt.pieces]
        length = sum(lengths)
        own = read_patches(columns, length, sampled, len(reply.ids))
        given = read_patches(prompt_columns, 0, length, length)
        if not all(map(conditions, given)):
            raise ValueError(
                f"Only columns that condition the model go with a prompt, not {list(prompt_columns)}"
            )
        earlier, shared = self._last.patches if self._last else (), sum(lengths[: prompt.kept])
        patches, extends = prompt_patches(earlier, shared, given, prompt.extends, self._prompter.append_only)
        if prompt.extends and not extends:
            prompt = prompt._replace(pieces=untrained(prompt.pieces), extends=False)
        assert reply.sample is not None
        sample = reply.sample._replace(patches=[patch for patch in own if not conditions(patch)])
        patches += filter(conditions, own)
        return turn._replace(prompt=prompt, reply=reply._replace(sample=sample), patches=patches)

    def _current_prompt(self) -> RenderedPrompt:
        if self._prompt is None:
            self._prompt = self._prompter.prompt(self._messages[-1], self._prepared, self._last)
        return self._prompt


def episode_rows(transcript: Transcript, turn_rewards: Sequence[float | None] = ()) -> EpisodeRows:
    """What ``Transcript.finish`` makes its batch from, for joining many episodes at once."""
    turns, inherited = transcript._turns, transcript._inherited
    own = turns[inherited:]
    if len(turn_rewards) not in (0, len(own), len(turns)):
        raise ValueError(f"Got {len(turn_rewards)} turn rewards for {len(turns)} replies")
    ends: list[Turn] = []  # the last turn of each row
    for turn in own or turns[-1:]:
        if turn.prompt.extends and ends:
            ends.pop()
        ends.append(turn)
    rows: list[Sequence[Piece]] = [turn.row for turn in ends]
    if not own:
        rows = [untrained(rows[0]) if turns else transcript._current_prompt().pieces]
    elif inherited and own[0].prompt.extends:  # the first row starts with the parent's
        shared = len(own[0].prompt.pieces)
        rows[0] = (*untrained(rows[0][:shared]), *rows[0][shared:])
    last = turns[-1].reply.sample if turns else None
    fields = {
        "episode_id": transcript._episode_id,
        "parent_id": transcript._parent_id,
        "group_id": transcript.group_id,
        "finish": last.finish if last else Finish.UNKNOWN,
    }
    pairs = zip(reversed(own), reversed(list(turn_rewards)), strict=False)
    rewards = {turn.reply.message: float(reward) for turn, reward in pairs if reward is not None}
    episode = EpisodeRows(rows, fields, rewards)
    if transcript._template.processor:
        episode.images = [turn.prompt.images for turn in ends] or [transcript.prompt_images]
    if turns and turns[-1].patches:
        episode.patches = [turn.patches for turn in ends]
    return episode


def names_all(messages: Sequence[Message], tools: list[Schema]) -> bool:
    """Whether the messages mention every tool, as they do if they describe the tools themselves."""
    text = " ".join(text_of(message) for message in messages if message["role"] != "tool")
    return all(tool.get("function", tool).get("name", "") in text for tool in tools)
