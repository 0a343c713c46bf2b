"""The viewer

A memmap store of 100,000 episodes (groups of 8; 100 prompt tokens and 60 sampled; 100 versions). Writing
covers opening the store, the audit and the text, with the tokenizer loaded. Opening is until headless
Chromium has drawn the page, and is measured where Chromium is installed.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from transformers import AutoTokenizer

from benchmarks.peers.harness import Row, interleave
from llm_data import Trajectories
from llm_replay import LazyMemmapStorage, ReplayBuffer, view

PROMPT, REPLY, ROWS = 100, 60, 1000


def episodes(version):
    prompts = torch.randint(20, 49152, (ROWS // 8, PROMPT)).repeat_interleave(8, 0)
    ids = torch.cat([prompts, torch.randint(20, 49152, (ROWS, REPLY))], 1).flatten()
    mask = (torch.arange(PROMPT + REPLY) >= PROMPT).repeat(ROWS)
    rows = {"group_id": version * ROWS + torch.arange(ROWS) // 8, "group_size": 8, "reward": torch.rand(ROWS)}
    offsets = torch.arange(ROWS + 1) * (PROMPT + REPLY)
    return Trajectories.from_flat(
        ids, offsets, mask, -torch.rand(len(ids)) * mask, version=version, rows=rows
    )


def run():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        store, page = Path(folder, "store"), Path(folder, "page.html")
        with ReplayBuffer(LazyMemmapStorage(100 * ROWS, path=store)) as buffer:
            for version in range(100):
                buffer.extend(episodes(version))

        def write():
            with ReplayBuffer.open(store, readonly=True) as buffer:
                view(buffer, tokenizer).save(page)

        seconds = interleave({"ours": write}, 1, 3)["ours"]
        yield Row("write the page", "s", seconds, note=f"{page.stat().st_size / 1e6:.1f} MB")
        if chromium := shutil.which("chromium"):
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium)

                def show():
                    with browser.new_context(offline=True) as context:
                        tab = context.new_page()
                        tab.goto(page.as_uri())
                        tab.wait_for_selector(".reply")

                yield Row("open the page", "s", interleave({"ours": show}, 1, 3)["ours"])
