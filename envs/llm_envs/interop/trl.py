"""An environment and a policy as the ``rollout_func`` of TRL's ``GRPOTrainer``."""

import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from llm_data.chat.messages import text_of
from llm_data.chat.processor import processor_for
from llm_data.models.padded_images import first_stray
from llm_data.objectives.trained import sampled_otherwise
from llm_data.record.fields import Finish
from llm_data.record.images import row_images
from llm_data.record.parts import renormalised
from llm_data.record.trajectories import Trajectories
from llm_envs.collectors.player import Job
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.hashing import stable_hash
from llm_envs.interop.trl_images import TrainerImages
from llm_envs.policies.protocol import Policy
from llm_envs.policies.transformers.policy import TransformersPolicy
from llm_envs.policies.weights import fingerprint
from llm_envs.threads.calling import together
from llm_envs.threads.loop import run

_POSITION = "env_position"
# The optional columns that change what the trainer must compute, and that a rollout_func cannot return.
_UNSUPPORTED = {"tokens.routes": "expert routes", "support.ids": "kept sets"}


class TRLRollouts:
    """Plays TRL's prompts in an environment, with the trainer's latest weights.

    Give ``GRPOTrainer`` this object as ``rollout_func``, its ``reward`` as the reward function, and its
    ``dataset()`` as the data. With any policy but ``TransformersPolicy``, TRL applies its importance
    correction, as the ``vllm_importance_sampling`` settings of ``GRPOConfig`` say.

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
        self._fingerprint: object = None
        self._corrected: Any = None
        self._images: TrainerImages | None = None
        self._samples = itertools.count()

    def dataset(self) -> Any:
        """The environment's prompts as a ``datasets.Dataset``, which may be shuffled, filtered or split.

        TRL hands over a prompt without its other columns, so its messages carry its place in the environment.
        """
        prompts = [
            [
                {"role": message["role"], "content": text_of(message), _POSITION: position}
                for message in prompt.messages or [{"role": "user", "content": ""}]
            ]
            for position, prompt in enumerate(self._env.prompts)
        ]
        return importlib.import_module("datasets").Dataset.from_dict({"prompt": prompts})

    def attach(self, trainer: Any) -> None:
        """Let ``trainer`` see the episodes' images. Call it once, before ``trainer.train()``."""
        if trainer.args.use_liger_kernel or trainer.args.mask_truncated_completions:
            raise ValueError(
                "Images need use_liger_kernel=False, since its loss bypasses the model's forward, and "
                "mask_truncated_completions=False, which would hide a reply's images from attention."
            )
        if self._images is None or self._images.trainer is not trainer:
            self._images = TrainerImages(trainer, processor_for(getattr(self._policy, "processor", None)))

    @staticmethod
    def reward(env_reward: list[float | None], **_: Any) -> list[float | None]:
        """A TRL reward function that passes on the column ``env_reward``, which is None where unscored."""
        return env_reward

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One episode for each entry of ``prompts``, in order. TRL repeats a prompt to ask for a group."""
        _check_trainer(trainer, len(prompts))
        if trainer is not self._corrected and _skips_correction(trainer, self._policy):
            _apply_correction(trainer)
            self._corrected = trainer
        self._update_weights(trainer)
        jobs = list(self._jobs(prompts, trainer))
        groups = together(play_group(self._env, self._policy, job.prompt, job.seeds) for job in jobs)
        batch = Trajectories.cat(run(groups))
        _check_batch(batch, trainer.args.temperature)
        corrects = trainer.args.vllm_importance_sampling_correction and (
            trainer.use_vllm or trainer is self._corrected
        )
        if trainer.model.training and (corrects or trainer.args.off_policy_mask_threshold is not None):
            _check_log_probs(batch)
        if self._on_batch is not None:
            self._on_batch(batch)
        return _for_trl(batch, self._policy.tokenizer.eos_token_id or 0, self._pass_images(batch, trainer))

    def _update_weights(self, trainer: Any) -> None:
        """The weights can change while the step does not, as when the trainer loads its best model."""
        model, step = trainer.accelerator.unwrap_model(trainer.model), trainer.state.global_step
        current = fingerprint(model)
        if (step, current) != (self._step, self._fingerprint):
            run(self._policy.update_weights(model, step))
        if step != self._step:
            self._samples = itertools.count()
        self._step, self._fingerprint = step, current

    def _pass_images(self, batch: Trajectories, trainer: Any) -> list[int]:
        """Give the trainer each row's images, and return how many of the row's tokens it can read."""
        rows, lengths = row_images(batch.columns()), batch.lengths.tolist()
        if self._images is None or self._images.trainer is not trainer:
            if any(rows):
                raise ValueError(
                    "The rollouts have images, which a rollout_func cannot return. "
                    "Call rollouts.attach(trainer) before trainer.train()."
                )
            return list(lengths)
        for number, (row, images) in enumerate(zip(batch, rows, strict=True)):
            # A model's own forward takes a sampled placeholder for an image, so the row ends before it.
            if (stray := first_stray(self._images.processor, images, row.tokens.ids)) is not None:
                trained = row.tokens.mask[:stray].nonzero()
                lengths[number] = length = int(trained[-1]) + 1 if len(trained) else stray
                rows[number] = [image for image in images if image.stop <= length]
        self._images.rows = rows
        return list(lengths)

    def _jobs(self, prompts: list[Any], trainer: Any) -> Iterator[Job]:
        size = _group_size(trainer)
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


def _group_size(trainer: Any) -> int:
    return int(trainer.num_generations if trainer.model.training else trainer.num_generations_eval)


def _check_trainer(trainer: Any, prompts: int) -> None:
    if trainer.tools or trainer.environment_factories:
        raise ValueError(
            "With tools= or environment_factory=, TRL ignores env_mask and would train on the environment's "
            "tokens. Give the tools to the environment, as in ChatEnv(tools=...), and not to GRPOTrainer."
        )
    if trainer.accelerator.num_processes > 1 and prompts % _group_size(trainer):
        raise ValueError(
            f"Each process gets {prompts} prompts, which would split a group of {_group_size(trainer)} "
            "between processes. Make per_device_train_batch_size * steps_per_generation, and "
            "per_device_eval_batch_size, multiples of num_generations."
        )


def _skips_correction(trainer: Any, policy: Policy) -> bool:
    """TRL corrects for a sampler's numerics only if it started that sampler itself."""
    wanted = trainer.args.vllm_importance_sampling_correction and not isinstance(policy, TransformersPolicy)
    return bool(wanted and not trainer.use_vllm)


def _apply_correction(trainer: Any) -> None:
    """Set ``use_vllm`` during the loss alone. There it turns on the correction, and needs no engine."""
    if trainer.loss_type == "vespo" and not trainer.vllm_importance_sampling_mode.startswith("token"):
        raise ValueError("vespo needs a vllm_importance_sampling_mode of token_truncate or token_mask.")
    compute_loss = trainer.compute_loss

    def corrected(*args: Any, **kwargs: Any) -> Any:
        before, trainer.use_vllm = trainer.use_vllm, True
        try:
            return compute_loss(*args, **kwargs)
        finally:
            trainer.use_vllm = before

    trainer.compute_loss = corrected


def _check_log_probs(batch: Trajectories) -> None:
    if (sampled_otherwise(batch.rows) | renormalised(batch.rows)).any():
        raise ValueError(
            "TRL's importance correction needs the sampler's log-probs over the whole vocabulary. Sample "
            "above temperature 0 with top-k and top-p off, and start vLLM with "
            "logprobs_mode='processed_logprobs'. Or set vllm_importance_sampling_correction=False, and no "
            "off_policy_mask_threshold."
        )


def _check_batch(batch: Trajectories, temperature: float) -> None:
    for key, values in batch.columns().items():
        if key in _UNSUPPORTED and (values != -1).any():
            raise ValueError(f"The rollouts have {_UNSUPPORTED[key]}, and TRL would score them without.")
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


def _for_trl(batch: Trajectories, filler: int, lengths: list[int]) -> dict[str, list[Any]]:
    lists = batch.to_lists()
    out: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for row, length in enumerate(lengths):
        ids, mask, log_probs = (lists[name][row][:length] for name in ("ids", "mask", "log_probs"))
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
