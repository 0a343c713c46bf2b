"""Replay buffers

One thread. *Ragged* is 8,192 rows of lognormal length (mean 675, at most 4,096), sampled as a packed batch;
TorchRL takes the fastest of its three routes and returns ids, mask and log-probs, where we return the whole
record. *Fixed* is 10,000 rows of 5 floats and 3x32x32 bytes, beside TorchRL's storage of the same name. Our
memmap storage checksums every row that it writes, and every row that it reads unless that passed in the last
10 seconds, as most here have. TorchRL's overwrites its rows in place, with no checksum and no commit, so the
*checked* case gives it both: one XXH64 of each field's new rows, and a record of those and the cursor. The
limit is one plain copy of as many bytes, from a source that stays in the processor's cache. A buffer's rows
do not stay there, so one case also gives a copy from a random place in a source with as many bytes as all the
rows.
"""

import functools
import os
import random
import struct
import tempfile

import torch
from tensordict import TensorDict, lazy_stack
from xxhash import xxh64_intdigest

from benchmarks.peers.harness import TORCHRL_PYTHON, Remote, race
from benchmarks.peers.replay_workloads import STORAGES, filled, fixed_rows, ragged_rows
from llm_replay import PrioritizedSampler, SliceSampler

BATCH = 256
FIELDS = ("ids", "mask", "log_probs")


def torchrl_buffer(storage, rows, **options):
    from torchrl import data

    kinds = {
        "list": data.ListStorage,
        "stack": data.LazyStackStorage,
        "tensor": data.LazyTensorStorage,
        "memmap": data.LazyMemmapStorage,
    }
    buffer = data.ReplayBuffer(storage=kinds[storage](len(rows)), **options)
    buffer.extend(rows)
    return buffer


def pack(rows):
    lengths = torch.tensor([row["ids"].shape[0] for row in rows])
    return {name: torch.cat([row[name] for row in rows]) for name in FIELDS}, lengths.cumsum(0)


def torchrl_ragged_routes(batch):
    columns = [getattr(batch.tokens, name).split(batch.lengths.tolist()) for name in FIELDS]
    rows = [
        {name: part.clone() for name, part in zip(FIELDS, row, strict=True)}
        for row in zip(*columns, strict=True)
    ]
    listed = torchrl_buffer("list", rows, collate_fn=pack)
    stacked = torchrl_buffer("stack", lazy_stack([TensorDict(row) for row in rows]))
    table = {name: batch.pad(getattr(batch.tokens, name)) for name in FIELDS}
    padded = torchrl_buffer("tensor", TensorDict({**table, "length": batch.lengths}, [len(batch)]))

    def unpad():
        sample = padded.sample(BATCH)
        lengths = sample["length"].tolist()
        return {
            name: torch.cat([row[:n] for row, n in zip(sample[name], lengths, strict=True)])
            for name in FIELDS
        }

    return {
        "TorchRL ListStorage": lambda: listed.sample(BATCH),
        "TorchRL LazyStackStorage": lambda: pack(stacked.sample(BATCH).tensordicts),
        "TorchRL padded": unpad,
    }


def plain_copy(size):
    source, target = torch.ones(2, int(size), dtype=torch.uint8)
    return "plain copy", functools.partial(target.copy_, source)


def uncached_copy(size, parts):
    target, *sources = torch.ones(parts + 1, int(size), dtype=torch.uint8)
    return "uncached copy", lambda: target.copy_(random.choice(sources))


def ragged():
    batch = ragged_rows(8192)
    peers, size = torchrl_ragged_routes(batch), BATCH * 17 * batch.lengths.float().mean()
    cases = [(storage, plain_copy(size)) for storage in STORAGES]
    for storage, limit in [*cases, ("tensor", uncached_copy(size, len(batch) // BATCH))]:
        case = f"sample 256 ragged, {storage}" + ", again" * (limit[0] != "plain copy")
        with filled(storage, batch) as ours:
            yield race(case, functools.partial(ours.sample, BATCH), peers, limit)


def fixed():
    rows, fresh, size = fixed_rows(10_000), fixed_rows(400), 20 + 3 * 32 * 32
    for storage in STORAGES:
        theirs = torchrl_buffer(storage, rows)
        with filled(storage, rows) as ours:
            for case, method, argument, count in [
                ("sample 256", "sample", BATCH, BATCH),
                ("extend by 400", "extend", fresh, 400),
            ]:
                our_work, their_work = (
                    functools.partial(getattr(b, method), argument) for b in (ours, theirs)
                )
                yield race(
                    f"{case} fixed, {storage}", our_work, {"TorchRL": their_work}, plain_copy(count * size)
                )


def checked():
    rows, fresh = fixed_rows(10_000), fixed_rows(400)
    theirs = torchrl_buffer("memmap", rows)
    with filled("memmap", rows) as ours, tempfile.TemporaryFile() as manifest:

        def commit():
            digests = [xxh64_intdigest(values.numpy()) for values in fresh.values()]
            cursor = int(theirs.extend(fresh)[-1])
            os.pwrite(manifest.fileno(), struct.pack("<3Q", cursor, *digests), 0)

        yield race("extend by 400 fixed, memmap, checked", lambda: ours.extend(fresh), {"TorchRL": commit})


def slices():
    from torchrl import data

    rows = fixed_rows(10_000, episode_length=100)
    sampler = data.SliceSampler(slice_len=8, traj_key="episode", cache_values=True, truncated_key=None)
    theirs = torchrl_buffer("tensor", rows, sampler=sampler)
    with filled("tensor", rows, SliceSampler(8)) as ours:
        yield race(
            "sample 32 slices of 8 fixed", lambda: ours.sample(32), {"TorchRL": lambda: theirs.sample(BATCH)}
        )


def torchrl_prioritized():
    from torchrl import data

    torch.set_num_threads(1)
    buffer = torchrl_buffer("tensor", fixed_rows(10_000), sampler=data.PrioritizedSampler(10_000, 0.6, 0.4))

    def work():
        _, info = buffer.sample(BATCH, return_info=True)
        buffer.update_priority(info["index"], torch.rand(BATCH))

    return work


def prioritized():
    ours = filled("tensor", fixed_rows(10_000), PrioritizedSampler(alpha=0.6, beta=0.4))

    def work():
        ours.update_priorities(ours.draw(BATCH).keys, torch.rand(BATCH))

    with ours, Remote(torchrl_prioritized, python=TORCHRL_PYTHON) as theirs:
        yield race("sample 256 fixed by priority, and update", work, {"TorchRL": theirs})


def run():
    torch.set_num_threads(1)
    for cases in (ragged, fixed, checked, slices, prioritized):
        yield from cases()
