"""An environment and a policy as the ``rollout_func`` of TRL's ``GRPOTrainer``."""

import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from llm_data.record.fields import Finish
from llm_data.record.trajectories import Trajectories
from llm_envs.collectors.player import Job
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.hashing import stable_hash
from llm_envs.policies.protocol import Policy
from llm_envs.threads.calling import together
from llm_envs.threads.loop import run

_POSITION = "env_position"


class TRLRollouts:
    """Plays TRL's prompts in an environment, with the trainer's latest weights.

    Give ``GRPOTrainer`` this object as ``rollout_func``, its ``reward`` as the reward function, and its
    ``dataset()`` as the data.

    Args:
        env: the environment. Each of its episodes must stay one row, which ``append_only=True`` ensures.
        policy: samples the replies, at the trainer's temperature.
        seed: decides every sample's random stream, together with the step and the process.
        on_batch: is given each batch as it is played, as ``buffer.extend`` may be to keep them.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        *,
        seed: int = 0,
        on_batch: Callable[[Trajectories], object] | None = None,
    ) -> None:
        self._env, self._policy, self._seed, self._on_batch = env, policy, seed, on_batch
        self._step = -1
        self._samples = itertools.count()

    def dataset(self) -> Any:
        """The environment's prompts as a ``datasets.Dataset``, which may be shuffled, filtered or split.

        TRL hands over a prompt without its other columns, so its messages carry its place in the environment.
        """
        prompts = [
            [
                {"role": message["role"], "content": message.get("content") or "", _POSITION: position}
                for message in prompt.messages or [{"role": "user"}]
            ]
            for position, prompt in enumerate(self._env.prompts)
        ]
        return importlib.import_module("datasets").Dataset.from_dict({"prompt": prompts})

    @staticmethod
    def reward(env_reward: list[float | None], **_: Any) -> list[float | None]:
        """A TRL reward function that passes on the column ``env_reward``, which is None where unscored."""
        return env_reward

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One episode for each entry of ``prompts``, in order. TRL repeats a prompt to ask for a group."""
        if (step := trainer.state.global_step) != self._step:
            run(self._policy.update_weights(trainer.accelerator.unwrap_model(trainer.model), step))
            self._step, self._samples = step, itertools.count()
        jobs = list(self._jobs(prompts, trainer))
        groups = together(play_group(self._env, self._policy, job.prompt, job.seeds) for job in jobs)
        batch = Trajectories.cat(run(groups))
        _check(batch, trainer.args.temperature)
        if self._on_batch is not None:
            self._on_batch(batch)
        return _for_trl(batch, self._policy.tokenizer.eos_token_id or 0)

    def _jobs(self, prompts: list[Any], trainer: Any) -> Iterator[Job]:
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        stream = (self._seed, self._step, trainer.accelerator.process_index)
        for position, repeats in itertools.groupby(map(_position, prompts)):
            seeds = [stable_hash(*stream, next(self._samples)) for _ in repeats]
            for start in range(0, len(seeds), size):
                yield Job(position, tuple(seeds[start : start + size]))


def _position(prompt: Any) -> int:
    if isinstance(prompt, str) or _POSITION not in prompt[0]:
        raise ValueError(
            "Give the trainer the prompts from this TRLRollouts: train_dataset=rollouts.dataset()"
        )
    return int(prompt[0][_POSITION])


def _check(batch: Trajectories, temperature: float) -> None:
    if batch.rows.segment.any():
        raise ValueError(
            "The chat template rewrote an earlier turn, so an episode took several rows, and TRL takes one. "
            "Make the environment with append_only=True."
        )
    for sampled in batch.rows.temperature.unique().tolist():
        if sampled > 0 and not math.isclose(sampled, temperature, rel_tol=1e-6):
            raise ValueError(
                f"The policy samples at temperature {sampled:g}, but TRL would score at {temperature:g}. "
                "Give Sampling and GRPOConfig the same."
            )


def _for_trl(batch: Trajectories, filler: int) -> dict[str, list[Any]]:
    lists = batch.to_lists()
    out: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for ids, mask, log_probs in zip(lists["ids"], lists["mask"], lists["log_probs"], strict=True):
        if True in mask:
            # TRL takes a completion whose last token is not a stop token for a truncated one.
            start, stop = mask.index(True), len(mask) - mask[::-1].index(True)
        else:  # It got no reply, and TRL needs one token, which is not trained.
            start, stop = len(ids), len(ids) + 1
            ids, mask, log_probs = [*ids, filler], [*mask, False], [*log_probs, 0.0]
        out["prompt_ids"].append(ids[:start])
        out["completion_ids"].append(ids[start:stop])
        out["logprobs"].append(log_probs[start:stop])
        out["env_mask"].append(list(map(int, mask[start:stop])))
    finish = [Finish(reason).name.lower() for reason in batch.rows.finish.tolist()]
    return out | {"env_reward": lists["reward"], "env_info": batch.info.tolist(), "env_finish": finish}
