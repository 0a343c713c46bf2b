"""Episodes as text. The only escape codes in it are our own."""

from collections.abc import Iterator
from typing import Any

from llm_data.record.trajectories import Trajectories
from llm_replay.viewer.episodes import Plain, episodes_of
from llm_replay.viewer.text import Speller

_BOLD, _DIM, _PLAIN = "\x1b[1m", "\x1b[2m", "\x1b[0m"


def episode_texts(batch: Trajectories, row_numbers: list[int], tokenizer: Any, colour: bool) -> Iterator[str]:
    """One text an episode. With ``colour``, what the policy did not write is dim."""
    speller = Speller(tokenizer)
    for episode in episodes_of(batch, row_numbers, speller):
        lines = [f"{_BOLD}{_heading(episode)}{_PLAIN}" if colour else _heading(episode)]
        lines += [f"info: {episode['info']}"] if episode["info"] else []
        for place, row in enumerate(episode["rows"]):
            turns = row["turns"]
            if place:  # its start repeats the conversation, as the template rewrote it
                first = row["runs"][0][0] if row["runs"] else 0
                turns = turns[max(0, sum(turn["stop"] <= first for turn in turns) - 1) :]
                lines.append(
                    f"-- continues in row {row['number']}, after {turns[0]['start']} tokens of context --"
                )
            for turn in turns:
                lines.append(f"[{turn['role']}{': tool call' * turn['callsTool']}]")
                # Indented, so that no message can pass for a heading.
                lines += [f"    {line}" for line in _body(turn, row["runs"], speller, colour).split("\n")]
        yield "\n".join(lines)


def _heading(episode: Plain) -> str:
    reward = "unscored" if episode["reward"] is None else f"reward {episode['reward']:.4g}"
    version = "" if episode["version"] is None else f", version {episode['version']}"
    return (
        f"== Row {episode['rows'][0]['number']}: {reward}, {episode['sampled']} sampled tokens, "
        f"finish {episode['finish']}{version} =="
    )


def _body(turn: Plain, runs: list[list[int]], speller: Speller, colour: bool) -> str:
    runs = [run for run in runs if run[0] < turn["stop"] and run[1] > turn["start"]]
    parts, at, dim = [], turn["start"], False
    for piece in (speller.pieces[number] for number in turn["pieces"]):
        if colour and dim == any(start <= at < stop for start, stop in runs):
            dim = not dim
            parts.append(_DIM if dim else _PLAIN)
        parts.append(piece.text)
        at += len(piece.ids)
    return "".join(parts).strip("\n") + _PLAIN * dim
