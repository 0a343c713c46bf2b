"""Two ranks on Gloo. They start once, and serve every test that needs them."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def on_two_ranks(function, *args):
    """What ``function(rank, *args)`` gives on each rank. It must be defined at the top of a module."""
    ranks = _ranks()
    try:
        for pipe, _ in ranks:
            pipe.send((function, args))
        results, pending = {}, [pipe for pipe, _ in ranks]
        while pending:
            for pipe in wait(pending):
                pending.remove(pipe)
                file, error = pipe.recv()
                assert error is None, error
                results[pipe] = torch.load(file, weights_only=False)
    except BaseException:  # The ranks may be out of step, so the next test gets new ones.
        stop()
        raise
    return [results[pipe] for pipe, _ in ranks]


def fsdp(model, *units, reshard_after_forward=None, **precision):
    """Shard each of the units, and then the root."""
    options = {"mp_policy": MixedPrecisionPolicy(**precision), "reshard_after_forward": reshard_after_forward}
    for unit in (*units, model):
        fully_shard(unit, mesh=_mesh(), **options)
    return model


@atexit.register
def stop():
    if _ranks.cache_info().currsize:
        for _, process in _ranks():
            process.kill()
            process.join()
        _ranks.cache_clear()


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (2,))


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="ranks", ignore_cleanup_errors=True)


@functools.cache
def _ranks():
    context, folder, ranks = multiprocessing.get_context("spawn"), tempfile.mkdtemp(dir=_folder().name), []
    for rank in range(2):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, Path(folder), theirs), daemon=True)
        process.start()
        theirs.close()
        ranks.append((ours, process))
    return ranks


def _serve(rank, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(minutes=4), 2, rank)
    with contextlib.suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                torch.save(function(rank, *args), folder / f"{rank}.pt")
            except Exception:
                pipe.send((None, f"On rank {rank}: {traceback.format_exc()}"))
            else:
                pipe.send((folder / f"{rank}.pt", None))
