"""Starting up

Each figure is the median of three new processes. An import is timed after that of tensordict. First use is
the time that a few tiny rows take in a new process, which goes on loading numba, and on compiling the kernels
or reading them from its cache. *The loop* writes and samples groups on disk, cuts micro-batches and shares
prefixes. *Every kernel* adds GAE and those that SmolLM2 samples with on a CPU.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.peers.harness import ROOT, Row

PROCESSES = 3


def time_import(package):
    importlib.import_module("tensordict")
    start = time.perf_counter()
    importlib.import_module(package)
    return time.perf_counter() - start


def the_loop():
    from llm_data import Trajectories
    from llm_data.kernels.trie import build_trie
    from llm_replay import GroupSampler, LazyMemmapStorage, ReplayBuffer

    fresh = Trajectories.from_lists([[1, 2], [1, 3], [4, 5]], [[False, True]] * 3, group=[0, 0, 1])
    with ReplayBuffer(LazyMemmapStorage(8), GroupSampler(max_lag=1, max_uses=1)) as buffer:
        buffer.extend(fresh)
        batch = buffer.sample(2)
    for micro in batch.micro_batches(max_tokens=4):
        trie = build_trie(micro.tokens.ids, micro.offsets)
        trie.slots(), trie.subtree_ends()


def the_rest():
    import torch

    from llm_data import gae
    from llm_envs.policies.transformers.cpu.launch import kernel

    gae(torch.ones(3), torch.ones(3), torch.tensor([0, 3]), 1.0, 1.0)
    for name, *constants in [("linear",), ("norm", 0), ("attention", 64, 64, 3)]:
        kernel(name, torch.float32, *constants)


def time_first_use():
    """The seconds until the loop has run, and until every kernel has."""
    for package in ("llm_envs", "llm_replay"):
        importlib.import_module(package)
    times = [time.perf_counter()]
    for work in (the_loop, the_rest):
        work()
        times.append(time.perf_counter())
    return times[1] - times[0], times[2] - times[0]


def in_a_new_process(function, *args, **environment):
    code = f"from {__name__} import {function.__name__} as f; import json; print(json.dumps(f(*{args!r})))"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def run():
    for package in ("llm_data", "llm_envs", "llm_replay"):
        seconds = [in_a_new_process(time_import, package) for _ in range(PROCESSES)]
        yield Row(f"import {package}", "s", statistics.median(seconds))
    runs = {"empty": [], "filled": []}
    for _ in range(PROCESSES):
        with tempfile.TemporaryDirectory() as cache:
            for times in runs.values():
                times.append(in_a_new_process(time_first_use, NUMBA_CACHE_DIR=cache))
    for cache, times in runs.items():
        for work, seconds in zip(("the loop", "every kernel"), zip(*times, strict=True), strict=True):
            yield Row(f"first use of {work}, cache {cache}", "s", statistics.median(seconds))
