"""A ``vllm.LLM`` in this process, stepped by a thread so that requests join and leave its batch freely."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from llm_data.extras import require
from llm_envs.policies.vllm.engine import (
    ADAPTER_NAME,
    CACHE_KEPT,
    INTERRUPTED,
    NO_ROOM,
    Completion,
    EngineInfo,
)
from llm_envs.policies.vllm.prompts import EnginePrompt
from llm_envs.policies.vllm.transfer import Transfer
from llm_envs.policies.vllm.versions import require_vllm
from llm_envs.policies.weight_stream import WeightStream


class LocalEngine:
    """``LLM`` is not thread-safe, so one thread makes every call, and alone touches the requests."""

    def __init__(self, llm: Any, transfer: Any) -> None:
        self._vllm = require_vllm()
        if not isinstance(llm, self._vllm.LLM):
            raise TypeError(f"VLLMPolicy takes a vllm.LLM, such as LLM(model_name), got {type(llm).__name__}")
        self._llm, self._engine = llm, llm.llm_engine
        model, parallel = llm.model_config, self._engine.vllm_config.parallel_config
        in_process = require("vllm.v1.engine.core_client", "vllm").InprocClient
        self._in_process = isinstance(self._engine.engine_core, in_process)
        self._backend = parallel.distributed_executor_backend
        together = (
            parallel.tensor_parallel_size * parallel.pipeline_parallel_size * parallel.data_parallel_size
        )
        if self._backend == "external_launcher" and together > 1:
            raise ValueError(
                "An external_launcher engine that spans ranks needs the same requests at the same steps on "
                "all of them, which episodes do not give. Use one engine for each rank, or a server."
            )
        cache = self._engine.vllm_config.cache_config
        fills_gpu = cache.gpu_memory_utilization is None and cache.enable_extensible_kv_cache
        if fills_gpu and transfer:
            raise ValueError(NO_ROOM.format("the buffers of transfer="))
        self.info = EngineInfo(
            identity=uuid.uuid4().hex,
            context_length=model.max_model_len,
            log_probs_mode=model.logprobs_mode,
            has_lora=self._engine.vllm_config.lora_config is not None,
            label=llm.get_weight_version(),
            reads_images=model.multimodal_config is not None,
            returns_support=model.return_sampling_mask,
            returns_routes=self._engine.vllm_config.aux_output_config.enable_return_routed_experts,
            fills_our_gpu=fills_gpu,
        )
        self._transfer = Transfer(transfer, _transfer_client(llm)) if transfer else None
        # The current CUDA device belongs to a thread, and a new thread starts on device 0.
        on_device = torch.cuda.is_initialized() and partial(
            torch.cuda.set_device, torch.cuda.current_device()
        )
        self._thread = ThreadPoolExecutor(1, "vllm", initializer=on_device or None)
        self._requests: dict[str, Future[Completion]] = {}
        self._adapter: Any = None
        self._paused = self._step_queued = False

    @property
    def takes_tensors(self) -> bool:
        shares_memory = self._in_process and self._backend in ("uni", "external_launcher")
        return shares_memory or self._transfer is not None

    def hf_config(self) -> dict[str, Any]:
        return dict(self._llm.model_config.hf_config.to_dict())

    async def sample(self, prompt: EnginePrompt, params: dict[str, Any], adapted: bool) -> Completion:
        final_only = self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        sampling = self._vllm.SamplingParams(**params, output_kind=final_only)
        result: Future[Completion] = Future()
        self._thread.submit(self._admit, prompt, sampling, adapted, result)
        return await asyncio.wrap_future(result)

    async def label(self) -> str:
        return str(await self._call(self._llm.get_weight_version))

    async def pause(self) -> None:
        await self._call(self._pause)

    async def load_tensors(self, stream: WeightStream) -> None:
        if self._transfer is None:
            await self._reload(weights_iterator=iter(stream))
        else:
            await self._call(self._transfer.send, stream)
        # The copies are queued on the GPU, and the caller is about to change their sources.
        await self._call(self._llm.collective_rpc, "synchronize_device")

    async def assist(self, stream: WeightStream) -> None:
        """No other rank reaches this engine."""

    async def load_folder(self, folder: Path) -> None:
        await self._reload(weights_path=str(folder))

    async def load_adapter(self, folder: Path) -> None:
        request = partial(require("vllm.lora.request", "vllm").LoRARequest, ADAPTER_NAME, 1, str(folder))
        await self._call(self._engine.add_lora, request(load_inplace=True))
        self._adapter = request()  # With load_inplace, each step would read the folder again.

    async def resume(self, label: str) -> None:
        await self._call(self._resume, label)

    async def interrupt(self) -> None:
        await self._call(self._interrupt)

    async def _reload(self, **source: Any) -> None:
        await self._call(self._llm.collective_rpc, "reload_weights", kwargs=source)

    async def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))

    # The rest runs on the engine's thread.

    def _admit(self, prompt: EnginePrompt, sampling: Any, adapted: bool, result: Future[Completion]) -> None:
        request_id = uuid.uuid4().hex
        try:
            self._engine.add_request(
                request_id, prompt.for_engine(), sampling, lora_request=self._adapter if adapted else None
            )
        except self._vllm.exceptions.VLLMValidationError as error:
            _settle(result, ValueError(f"vLLM refused the request: {error}"))
        except Exception as error:
            _settle(result, error)
        else:
            self._requests[request_id] = result
            self._queue_step()

    def _queue_step(self) -> None:
        """Steps go to the back of the thread's queue, so new requests and updates get in between them."""
        if self._requests and not self._step_queued:
            self._step_queued = True
            self._thread.submit(self._step)

    def _step(self) -> None:
        self._step_queued = False
        if self._paused:
            return
        try:
            self._abort([key for key, result in self._requests.items() if result.cancelled()])
            # With nothing to do, an engine in another process would never answer.
            for output in self._engine.step() if self._requests else ():
                if output.finished and output.request_id in self._requests:
                    completion = _completion(output)
                    _settle(self._requests.pop(output.request_id), completion)
        except Exception as error:
            while self._requests:
                _settle(self._requests.popitem()[1], error)
        self._queue_step()

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            _settle(self._requests.pop(request_id), INTERRUPTED)
        if request_ids:
            self._engine.abort_request(request_ids)

    def _pause(self) -> None:
        self._paused = True
        # A reload may borrow the cache's memory, if the pause has cleared it. LLM has no call for that.
        self._engine.renderer.clear_mm_cache()  # It mirrors the core's cache of images, which is cleared too.
        core = self._engine.engine_core
        if self._in_process:
            core.engine_core.pause_scheduler(mode="keep", clear_cache=True)
        else:
            core.call_utility("pause_scheduler", "keep", True)

    def _resume(self, label: str) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise ConnectionError(CACHE_KEPT)
        if self.info.reads_images:  # The tower's features are cached apart from the keys and values.
            self._engine.reset_encoder_cache()
        self._llm.update_weight_version(label)
        self._llm.wake_up(tags=["scheduling"])
        self._paused = False
        self._queue_step()

    def _interrupt(self) -> None:
        self._abort(list(self._requests))


def _settle(result: Future[Completion], outcome: Completion | Exception) -> None:
    if not result.set_running_or_notify_cancel():
        return
    if isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)


def _completion(request: Any) -> Completion:
    output = request.outputs[0]
    ids = list(output.token_ids)
    return Completion(
        ids=ids,
        log_probs=[step[token].logprob for token, step in zip(ids, output.logprobs, strict=True)],
        labels=[span.version for span in output.weight_versions or () for _ in range(span.start, span.end)],
        finish_reason=output.finish_reason,
        prompt_ids=request.prompt_token_ids,
        support=None if output.sampling_mask is None else output.sampling_mask.token_ids,
        routes=output.routed_experts,
    )


def _transfer_client(llm: Any) -> SimpleNamespace:
    """vLLM ships such clients for its server and for Ray, and none for an ``LLM``."""
    return SimpleNamespace(
        init_weight_transfer_engine=lambda info: llm.init_weight_transfer_engine({"init_info": info}),
        start_weight_update=llm.start_weight_update,
        update_weights=lambda info: llm.update_weights({"update_info": info}),
        finish_weight_update=llm.finish_weight_update,
    )
