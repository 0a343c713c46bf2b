"""Files

Chats of four turns and about 190 tokens, in JSONL, with SmolLM2's tokenizer. `llm-replay import` runs in a
warm process, so start-up does not flatter its scaling. Its peer loads the file with `datasets` and maps
batched `apply_chat_template` over it. On equal work it gets the template with generation marks added, and
flushes its output to the disk as we do; its ids and masks are checked equal to ours. The Parquet batch is
2,048 rows of 512 tokens; the peer starts from the same table, already in Arrow, and reads it back as tensors.
"""

import json
import random
import shutil
import tempfile
from itertools import chain
from pathlib import Path

import torch

from benchmarks.peers.harness import Remote, Row, interleave, race
from llm_data import Trajectories, tokenize_chats
from llm_data.durable import sync_path
from llm_data.files import read_trajectories, to_arrow, write_trajectories
from llm_replay.cli import importing
from llm_replay.cli.main import build_parser

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDS = 256
MESSAGE = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED_MESSAGE = (
    "{% if message['role'] == 'assistant' %}{{'<|im_start|>assistant\n'}}{% generation %}"
    "{{message['content'] + '<|im_end|>'}}{% endgeneration %}{{'\n'}}{% else %}" + MESSAGE + "{% endif %}"
)


def write_chats(path, count, tokenizer):
    rng = random.Random(0)
    words = [word for word in tokenizer.batch_decode([[i] for i in range(300, 6000)]) if word.startswith(" ")]
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            messages = [
                {"role": role, "content": "".join(rng.choices(words, k=rng.randint(10, 60))).strip()}
                for role in ("user", "assistant") * 2
            ]
            print(json.dumps({"id": number, "messages": messages}), file=file)


def importer(path, saved):
    args = build_parser().parse_args(["import", path, f"{path}.store", "--tokenizer", saved, "--quiet"])
    tokenizer = importing.load_tokenizer(args)
    importing.load_tokenizer = lambda _: tokenizer  # loading it is start-up

    def work():
        args.run(args)
        shutil.rmtree(args.output)

    return work


def datasets_importer(path, tokenizer, *, masks):
    import datasets

    marked = tokenizer.chat_template.replace(MESSAGE, MARKED_MESSAGE)
    options = {"chat_template": marked, "return_assistant_tokens_mask": True} if masks else {}
    options["tokenizer_kwargs"] = {"return_attention_mask": False}

    def tokenize(rows):
        return dict(tokenizer.apply_chat_template(rows["messages"], return_dict=True, **options))

    def work(read=len):
        with tempfile.TemporaryDirectory() as cache:
            data = datasets.Dataset.from_json(str(path), cache_dir=cache)
            data = data.map(tokenize, batched=True, remove_columns=["messages"], new_fingerprint="ids")
            if masks:
                sync_path(output := Path(data.cache_files[0]["filename"]))
                sync_path(output.parent)
            return read(data)

    theirs, ours = work(datasets.Dataset.to_dict), tokenize_chats(path, tokenizer).tokens
    assert list(chain(*theirs["input_ids"])) == ours.ids.tolist()
    assert not masks or list(chain(*theirs["assistant_masks"])) == ours.mask.tolist()
    return work


def import_rows(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    small, large = folder / "small.jsonl", folder / "large.jsonl"
    write_chats(small, RECORDS, tokenizer)
    write_chats(large, 10 * RECORDS, tokenizer)
    saved = str(folder / "tokenizer")  # so that the two processes do not each ask the hub for it
    tokenizer.save_pretrained(saved)
    with Remote(importer, str(small), saved) as once, Remote(importer, str(large), saved) as tenfold:
        for masks, case in [(True, "equal work"), (False, "the peer makes no masks")]:
            peers = {"datasets": datasets_importer(small, tokenizer, masks=masks)}
            yield race(f"import {RECORDS:,} chats, {case}", once, peers, seconds=3)
        peers = {"datasets": datasets_importer(large, tokenizer, masks=True)}
        yield race(f"import {10 * RECORDS:,} chats, equal work", tenfold, peers, seconds=0)
        times = interleave({"once": once, "tenfold": tenfold}, seconds=0)
    yield Row("import 10x the chats: time", "x", times["tenfold"] / times["once"], note="at most 11")
    note = f"{once.peak_bytes / 2**20:.0f} MiB, then {tenfold.peak_bytes / 2**20:.0f} MiB"
    yield Row("import 10x the chats: peak memory", "x", tenfold.peak_bytes / once.peak_bytes, note=note)


def parquet_rows(folder):
    import datasets

    total = 2048 * 512
    mask = torch.arange(total) % 512 >= 256
    ids, offsets = torch.randint(50_000, (total,)), torch.arange(2049) * 512
    batch = Trajectories.from_flat(ids, offsets, mask, -torch.rand(total) * mask)
    table = datasets.Dataset(to_arrow(batch))
    ours, theirs = folder / "ours.parquet", folder / "theirs.parquet"

    def read_theirs():
        with tempfile.TemporaryDirectory() as cache:
            return datasets.Dataset.from_parquet(str(theirs), cache_dir=cache).with_format("torch")[:]

    peers = {"datasets": lambda: table.to_parquet(theirs)}
    yield race("write Parquet", lambda: write_trajectories(batch, ours), peers, seconds=1)
    yield race("read Parquet", lambda: read_trajectories(ours), {"datasets": read_theirs}, seconds=1)


def run():
    import datasets

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        yield from import_rows(Path(folder))
        yield from parquet_rows(Path(folder))
