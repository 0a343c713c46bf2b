"""The policy protocol on top of vLLM."""

import math
import os
from typing import Any

from llm_data.chat.processor import is_processor, tokenizer_of
from llm_data.record.fields import Finish
from llm_data.record.images import ImageError
from llm_envs.policies.protocol import Distribution, Reply, Request, Sampling
from llm_envs.policies.retry import Retry
from llm_envs.policies.sampling import (
    checked_sampling,
    default_stop_ids,
    distribution_of,
    records_support,
    sampling_for,
    token_budget,
)
from llm_envs.policies.vllm.engine import NOT_A_LOG_PROB, Completion, Engine
from llm_envs.policies.vllm.local import LocalEngine
from llm_envs.policies.vllm.prompts import engine_prompt, require_same_prompt
from llm_envs.policies.vllm.recording import require_recording, route_columns, support_column
from llm_envs.policies.vllm.server import ServerEngine
from llm_envs.policies.vllm.updates import Updater
from llm_envs.policies.weights import Weights

_LOWEST_TEMPERATURE = 0.01
_LOCAL_RETRIES = 3  # Nothing to wait for, but an update can make a request start again.


class _EnginePolicy:
    tokenizer: Any
    """The tokenizer whose ids the policy reads and writes."""
    processor: Any
    """The processor that was given in place of a tokenizer, or None."""
    context_length: int
    """The most tokens in a prompt and its reply together: the engine's ``max_model_len``."""
    sampling: Sampling
    """The settings of requests that carry none."""
    takes_adapters: bool
    """Whether the engine has LoRA enabled, so that a collector need only send a PEFT model's adapter."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        sampling: Sampling | None,
        retry: Retry,
        weights_folder: str | os.PathLike[str] | None,
    ) -> None:
        self.tokenizer = tokenizer_of(tokenizer)
        self.processor = tokenizer if is_processor(tokenizer) else None
        self.sampling = checked_sampling(sampling)
        self.context_length = engine.info.context_length
        self.takes_adapters = engine.info.has_lora
        self._engine, self._retry = engine, retry
        self._stop_ids = default_stop_ids(self.tokenizer)
        _check_temperature(self.sampling)
        require_recording(self.sampling, engine.info)
        if (mode := engine.info.log_probs_mode) not in ("raw_logprobs", "processed_logprobs"):
            raise ValueError(
                f"vLLM reports {mode}, not log-probs. Start it with logprobs_mode='processed_logprobs'."
            )
        self._updater = Updater(engine, retry, weights_folder)

    @property
    def version(self) -> int:
        """The version of the weights that now sample."""
        return self._updater.latest.version

    async def generate(self, request: Request) -> Reply:
        """Sample the reply to ``request``. vLLM batches it with the others that are under way."""
        return await self._retry.run("A reply", self._attempt, request)

    async def update_weights(self, weights: Weights, version: int) -> None:
        """Sample from ``weights`` from now on. Replies under way recompute their context, and go on.

        Args:
            weights: a model, a state dict, a PEFT model, or a folder that holds a model or an adapter. If
                they are sharded, every rank must call this.
            version: what the tokens that they sample carry.
        """
        await self._updater.update(weights, version)

    def snapshot(self) -> None:
        """Does nothing: vLLM always has its own copy of the weights."""

    async def close(self) -> None:
        """Delete the policy's copies of weights. The engine is the caller's, and keeps running."""
        await self._updater.close()

    async def _attempt(self, request: Request) -> Reply:
        sampling, info = sampling_for(request, self.sampling), self._engine.info
        _check_temperature(sampling)
        require_recording(sampling, info)
        if request.images and not info.reads_images:
            raise ImageError("The prompt holds an image, but vLLM runs a text-only model")
        cap, capped = token_budget(request, sampling, self.context_length)
        prompt = await engine_prompt(request.prompt_ids, request.images, self.processor)
        params = _sampling_params(sampling, self._sent(sampling), self._stop_ids)
        params |= {"seed": request.seed, "max_tokens": cap}
        revision = await self._updater.settled()
        completion = await self._engine.sample(prompt, params, revision.adapted)
        finish = {"stop": Finish.STOP, "length": capped}.get(completion.finish_reason)
        versions = revision.versions()
        if finish is None or not versions.keys() >= set(completion.labels):
            await self._updater.repair(revision)
            raise ConnectionError("vLLM interrupted the reply, or sampled it with other weights")
        if request.images:
            require_same_prompt(request.prompt_ids, completion.prompt_ids)
        if not all(NOT_A_LOG_PROB < value < math.inf for value in completion.log_probs):
            raise FloatingPointError("vLLM's logits hold NaN or infinity. Have the weights diverged?")
        return self._reply(request, sampling, completion, [versions[x] for x in completion.labels], finish)

    def _sent(self, sampling: Sampling) -> Distribution:
        """An engine that returns kept sets refuses greedy sampling, so it gets a top-k of 1 in its place."""
        if sampling.temperature == 0 and self._engine.info.returns_support:
            return Distribution(top_k=1)
        return distribution_of(sampling)

    def _reply(
        self,
        request: Request,
        sampling: Sampling,
        completion: Completion,
        versions: list[int],
        finish: Finish,
    ) -> Reply:
        sent, length = self._sent(sampling), len(request.prompt_ids)
        prompt_columns, columns = route_columns(completion, length) if sampling.record_routes else ({}, {})
        if records_support(sampling) or sent != distribution_of(sampling):
            columns["support.ids"] = support_column(completion)
        # vLLM reports raw log-probs for greedy sampling in either mode.
        processed = self._engine.info.log_probs_mode == "processed_logprobs" and sent.temperature
        return Reply(
            ids=completion.ids,
            log_probs=completion.log_probs,
            versions=versions,
            finish=finish,
            sampled_from=distribution_of(sampling),
            log_probs_of=sent if processed else Distribution(),
            columns=columns,
            prompt_columns=prompt_columns,
        )


class VLLMPolicy(_EnginePolicy):
    """Samples with a vLLM engine that this process started.

    Args:
        llm: a ``vllm.LLM``, which nothing else may use while the policy samples.
        tokenizer: the model's transformers tokenizer, or its processor if prompts may hold images.
        sampling: how replies are sampled. By default, ``Sampling()``.
        transfer: vLLM's ``NCCLTrainerInitInfo`` or ``IPCTrainerInitInfo``, to send tensors from GPU to GPU.
        weights_folder: where to write weights that go through files. By default, the temporary folder.
    """

    def __init__(
        self,
        llm: Any,
        tokenizer: Any,
        sampling: Sampling | None = None,
        *,
        transfer: Any = None,
        weights_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        retry = Retry(None, _LOCAL_RETRIES)
        super().__init__(LocalEngine(llm, transfer), tokenizer, sampling, retry, weights_folder)


class VLLMServerPolicy(_EnginePolicy):
    """Samples from a running vLLM server, and outlasts its restarts.

    Args:
        url: the server, started with ``VLLM_SERVER_DEV_MODE=1`` and ``--enable-scale-out``.
        tokenizer: the model's transformers tokenizer, or its processor if prompts may hold images.
        sampling: how replies are sampled. By default, ``Sampling()``.
        timeout: the most seconds for a reply or a weight update, retries included.
        retries: how often to try again after a lost connection. The wait doubles from 0.25 s to 4 s.
        api_key: the server's ``--api-key``.
        model: the served model's name or folder, if this machine knows it by another than the server does.
        transfer: vLLM's ``NCCLTrainerInitInfo`` or ``IPCTrainerInitInfo``, to send tensors from GPU to GPU.
        weights_folder: where to write weights for the server, which must see them under the same path.
    """

    def __init__(
        self,
        url: str,
        tokenizer: Any,
        sampling: Sampling | None = None,
        *,
        timeout: float = 900.0,
        retries: int = 60,
        api_key: str | None = None,
        model: str | None = None,
        transfer: Any = None,
        weights_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        retry = Retry(timeout, retries)
        engine = ServerEngine(url, timeout, api_key, transfer, model)
        super().__init__(engine, tokenizer, sampling, retry, weights_folder)


def _check_temperature(sampling: Sampling) -> None:
    if 0 < sampling.temperature < _LOWEST_TEMPERATURE:
        raise ValueError(
            f"vLLM would raise temperature {sampling.temperature} to {_LOWEST_TEMPERATURE}. Use 0 for greedy."
        )


def _sampling_params(sampling: Sampling, sent: Distribution, default_stops: frozenset[int]) -> dict[str, Any]:
    return {
        **vars(sent),
        "logprobs": 0,  # The chosen token's alone.
        # Unless told to ignore them, vLLM adds the EOS ids of the model's generation config.
        "ignore_eos": sampling.stop_ids is not None,
        "stop_token_ids": sorted(default_stops if sampling.stop_ids is None else sampling.stop_ids),
        "stop": list(sampling.stop),
        "detokenize": bool(sampling.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
