"""Our real policies run on stand-ins made from vLLM's source, so each call is bound to its signature.

It reads the installed vLLM, and each folder in ``VLLM_SOURCES`` (as ``PATH``) that holds an unpacked wheel.
"""

import asyncio
import functools
import importlib.util
import os
import re
import sys
import tomllib
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from llm_data import Trajectories
from llm_envs import Request, Sampling, VLLMPolicy, VLLMServerPolicy, VLLMTeacher
from llm_envs.policies import vllm as ours
from llm_envs.policies.vllm import versions
from llm_envs.policies.vllm.connection import GENERATE, Connection
from llm_envs.policies.vllm.prompts import EnginePrompt
from llm_envs.policies.weight_stream import WeightStream
from tests.docs.pages import ROOT
from tests.llm_envs.policies.vllm_source import Source

INSTALLED = importlib.util.find_spec("vllm")
ROOTS = [Path(folder, "vllm") for folder in os.environ.get("VLLM_SOURCES", "").split(os.pathsep) if folder]
ROOTS += [Path(INSTALLED.origin).parent] if INSTALLED else []
MODEL = {"max_model_len": 9, "logprobs_mode": "raw_logprobs", "multimodal_config": {}}
MODEL |= {"return_sampling_mask": False, "hf_config_path": None, "model": "name"}
TRANSFER = SimpleNamespace(backend="nccl")
BOUNDED = {"gpu_memory_utilization": 0.3}
UNBOUNDED = {"gpu_memory_utilization": None, "enable_extensible_kv_cache": True}  # the default from 0.34


@pytest.fixture(scope="module", params=ROOTS, ids=lambda root: root.parent.name)
def source(request):
    return Source(request.param)


@pytest.fixture
def vllm(source, monkeypatch):
    base = source.run("distributed/weight_transfer/base.py")

    def trainer_init(init_info, client, source):
        def send_weights():
            is_new = hasattr(base.WeightSource, "iter_full")
            described = source.metadata if is_new else source.metadata()
            assert [x.name for x in described] == [
                name for name, _ in (source.iter_full() if is_new else source)
            ]
            client.start_weight_update(), client.update_weights({}), client.finish_weight_update()

        client.init_weight_transfer_engine({})
        return stand_in("TrainerWeightTransferEngine", send_weights=send_weights)

    stand_in, module, build = source.object, source.module, lambda name: functools.partial(source.build, name)
    kinds = stand_in("RequestOutputKind", FINAL_ONLY=2)
    modules = [
        module("vllm.lora.request", LoRARequest=build("LoRARequest")),
        module("vllm.v1.engine.core_client", InprocClient=object),
        module(
            "vllm.distributed.weight_transfer",
            ParamMeta=base.ParamMeta,
            WeightSource=base.WeightSource,
            WeightTransferTrainerFactory=stand_in("WeightTransferTrainerFactory", trainer_init=trainer_init),
            HTTPVLLMWeightSyncClient=source.run(
                "distributed/weight_transfer/clients.py"
            ).HTTPVLLMWeightSyncClient,
        ),
        module(
            "vllm",
            __version__=re.search(
                r"__version__ = version = .(.*).", (source.root / "_version.py").read_text()
            )[1],
            LLM=object,
            SamplingParams=build("SamplingParams"),
            sampling_params=module("vllm.sampling_params", RequestOutputKind=kinds),
            exceptions=module("vllm.exceptions", VLLMValidationError=KeyError),
        ),
    ]
    for one in modules:
        monkeypatch.setitem(sys.modules, one.__name__, one)
    return modules[-1]


async def use_every_method(policy):
    await policy.generate(Request([1], 0))
    engine = policy._engine
    calls = {
        "label": (),
        "pause": (),
        "load_tensors": (WeightStream({"weight": torch.ones(2)}),),
        "assist": (WeightStream({"weight": torch.ones(2)}),),
        "load_folder": (Path("folder"),),
        "load_adapter": (Path("folder"),),
        "resume": ("default",),
        "sample": (EnginePrompt([1]), {}, True),
        "interrupt": (),
    }
    public = {
        name for name, x in vars(type(engine)).items() if asyncio.iscoroutinefunction(x) and name[0] != "_"
    }
    assert public == calls.keys()
    for name, args in calls.items():
        await getattr(engine, name)(*args)


def local_engine(source, in_process, cache=BOUNDED):
    stand_in, waiting = source.object, []

    def add_request(request_id, prompt, **_):
        source.build("TokensPrompt", **prompt, multi_modal_data={})
        waiting.append(request_id)

    output = stand_in(
        "CompletionOutput",
        token_ids=[2],
        logprobs=[{2: stand_in("Logprob", logprob=-1.0)}],
        weight_versions=[stand_in("WeightVersionSpan", version="default", start=0, end=1)],
        finish_reason="stop",
        sampling_mask=stand_in("SamplingMask", token_ids=[[2]]),
        routed_experts=None,
    )
    done = {"finished": True, "outputs": [output], "prompt_token_ids": [1]}
    sizes = dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"], 1)
    config = stand_in(
        "VllmConfig",
        lora_config=None,
        cache_config=stand_in("CacheConfig", **cache),
        parallel_config=stand_in("ParallelConfig", distributed_executor_backend="uni", **sizes),
        aux_output_config=stand_in("AuxOutputConfig", enable_return_routed_experts=False),
    )
    core = stand_in("InprocClient", engine_core=stand_in("EngineCore"))
    if not in_process:
        core = stand_in(
            "SyncMPClient", call_utility=lambda method, args: source.bind("EngineCoreProc", method, *args)
        )
    sys.modules["vllm.v1.engine.core_client"].InprocClient = type(core) if in_process else int
    engine = stand_in(
        "LLMEngine",
        vllm_config=config,
        engine_core=core,
        renderer=stand_in("BaseRenderer"),
        add_request=add_request,
        step=lambda: [stand_in("RequestOutput", request_id=waiting.pop(), **done)],
    )
    return stand_in(
        "LLM",
        llm_engine=engine,
        model_config=stand_in("ModelConfig", hf_config=SimpleNamespace(to_dict=dict), **MODEL),
        get_weight_version="default",
        reset_prefix_cache=True,
        collective_rpc=lambda method, kwargs=None: source.rpc(method, kwargs),
        init_weight_transfer_engine=lambda request: source.build("WeightTransferInitRequest", **request),
        update_weights=lambda request: source.build("WeightTransferUpdateRequest", **request),
    )


def test_calls_to_an_engine_in_the_process(source, vllm, tokenizer):
    for in_process, transfer in ((True, None), (False, TRANSFER)):
        policy = VLLMPolicy(local_engine(source, in_process), tokenizer, Sampling(), transfer=transfer)
        asyncio.run(use_every_method(policy))
        assert policy._engine.takes_tensors and policy._engine.hf_config() == {}
        policy._engine._requests["unfinished"] = Future()
        asyncio.run(policy._engine.interrupt())
    text = Path(ours.__file__).with_name("local.py").read_text()
    calls = {f"LLM.{name}" for name in re.findall(r"\b_?llm\.(\w+)\(", text)}
    calls |= {f"LLMEngine.{name}" for name in re.findall(r"\b_engine\.(\w+)\(", text)}
    assert calls and calls <= source.bound
    if UNBOUNDED.keys() <= source.members("CacheConfig").keys():
        assert VLLMPolicy(local_engine(source, True, UNBOUNDED), tokenizer)._engine.info.fills_our_gpu
        with pytest.raises(ValueError, match="gpu_memory_utilization"):
            VLLMPolicy(local_engine(source, True, UNBOUNDED), tokenizer, transfer=TRANSFER)


def test_calls_to_a_server(source, vllm, tokenizer, monkeypatch):
    json = source.json
    top = [json("GenerateLogProb", token_id=2, logprob=-1.0)]
    choice = json(
        "GenerateTokensChoice",
        token_ids=[2],
        logprobs=json(
            "GenerateLogProbs", content=[json("GenerateLogProbsContent", logprob=-1, top_logprobs=top)]
        ),
        weight_versions=[json("WeightVersionSpan", version="default", start=0, end=1)],
        finish_reason="stop",
        sampling_mask=None,
        routed_experts=None,
    )
    aux = json("AuxOutputConfig", enable_return_routed_experts=False)
    config = {"model_config": json("ModelConfig", **MODEL), "aux_output_config": aux, "lora_config": None}
    config["cache_config"] = cache = json("CacheConfig", **BOUNDED)
    literal = {
        "/version": {"version": vllm.__version__},
        "/server_info": {"vllm_config": json("VllmConfig", instance_id="1", **config)},
        "/weight_info": {"weight_version": "default"},
        "/reset_prefix_cache": {"success": True},
    }

    async def request(_, method, route, body=None):
        strings, path = source.route(method, route, body), route.partition("?")[0]
        if path == GENERATE:
            source.build("SamplingParams", **body["sampling_params"])
            source.build("GenerateRequest", content_parts=[], return_token_ids=True)  # as sent with images
            return json(
                "GenerateTokensResponse", choices=[choice], prompt_token_ids=[1], prompt_logprobs=[None]
            )
        if path == "/detokenize":
            return json("DetokenizeResponse", prompt=tokenizer.decode(body["tokens"]))
        if path == "/collective_rpc":
            source.rpc(**body)
        assert literal.get(path, {}).keys() <= strings
        return literal.get(path)

    monkeypatch.setattr(Connection, "request", request)
    url = "http://127.0.0.1:1"
    asyncio.run(use_every_method(VLLMServerPolicy(url, tokenizer, transfer=TRANSFER)))
    filled = VLLMTeacher(url, tokenizer).fill(Trajectories.from_lists([[1, 2]], [[False, True]]))
    assert filled.columns()["teacher.ids"].tolist() == [2]
    text = "".join(file.read_text() for file in Path(ours.__file__).parent.glob("*.py"))
    routes = set(re.findall(r'"(/[a-z][\w/]+)[?"]', text)) - {"/v1"}
    assert routes and routes <= source.bound
    cache |= UNBOUNDED
    VLLMServerPolicy(url, tokenizer)
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        VLLMServerPolicy(url, tokenizer, transfer=TRANSFER)


def test_the_extra_allows_the_checked_releases_and_others_are_refused():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (_, oldest), (_, newest) = versions.OLDEST, versions.NEWEST
    assert extras["vllm"] == [f"vllm>=0.{oldest},<0.{newest + 1}"]
    versions.require_checked(f"0.{newest}.1rc1+cpu", "It")
    for version in (f"0.{oldest - 1}.9", f"0.{newest + 1}.0", "1.33.0", "dev"):
        with pytest.raises(RuntimeError, match=re.escape(f"pip install '{extras['vllm'][0]}'")):
            versions.require_checked(version, "It")
