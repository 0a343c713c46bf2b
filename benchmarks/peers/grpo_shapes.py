"""GRPO steps of other shapes.

The step is that of `grpo_step`, on one prompt with 8 replies. Their lengths are spread evenly from a third of
the longest to the longest, and are the same on both sides, as is the count of all tokens. The prompt has 128
tokens, the longest reply 96, and the model is in float32, unless the table says otherwise. Models have random
weights and the widths of a published config. Their layers and vocabulary are cut by one factor, so that the
head keeps its share of the work.

| Shape | Config | Layers | Vocabulary | Also |
| - | - | - | - | - |
| `long` | SmolLM2-135M | 5 of 30 | 8,192 | A prompt of 64, and replies of 256 to 768 |
| `agent` | SmolLM2-135M | 5 of 30 | 8,192 | Replies of 8 to 24, each read as a call of a tool that gives 32 |
| `bfloat16` | SmolLM2-135M | 2 of 30 | 3,276 | Small: with no bfloat16 instructions, torch is slow |
| `lora` | SmolLM2-135M | 5 of 30 | 8,192 | Rank 16 on every linear layer but the head |
| `hybrid` | Qwen3.5-0.8B | 4 of 24 | 41,386 | transformers' reference kernels |
| `mixture` | Granite 3.1 1B-A400M | 2 of 24 | 4,096 | 8 of 32 experts |
| `images` | SmolVLM-256M | 5 of 30, and 2 of 12 | 8,192 | One picture of 1,024 patches and 64 tokens |

TRL runs the agent in its own tool loop. It trains on 1, 2 or 4 rows at a time, as suits the shape, sorted by
length, which drops most of its padding. Each side runs alone in a new process, with one step to warm up and
one timed. Two ratios are higher than a whole model on a GPU would give. With `bfloat16`, our sampling kernels
meet torch's emulation of that type. With `agent`, we skip part of the last layer on the context, which saves
about 12% of training in 5 layers and 2% in 30.

`python -m benchmarks.peers.grpo_shapes long` prints one shape, and `--help` lists its options for a GPU.
"""

import argparse
import functools
from dataclasses import replace

import torch

from benchmarks.peers import grpo_loops, report
from benchmarks.peers.grpo_step import measure
from benchmarks.peers.grpo_workloads import SHAPES, workload
from benchmarks.peers.harness import Row


def compare(shape, steps=2, **options):
    make = functools.partial(workload, shape, **options)
    ours, theirs = (measure(loop, steps, make) for loop in (grpo_loops.ours, grpo_loops.trl))
    assert ours.tokens == theirs.tokens, f"our rows have {ours.tokens} tokens, and TRL's {theirs.tokens}"
    note = f"{ours.tokens:,} tokens; {ours.peak / theirs.peak:.0%} of their peak memory"
    return Row(shape.case, "s", ours.seconds, "TRL GRPOTrainer", theirs.seconds, note=note)


def run():
    yield from map(compare, SHAPES.values())


def main():
    parser = argparse.ArgumentParser(description="Print the GRPO step beside TRL's, on some of the shapes.")
    parser.add_argument("shapes", nargs="+", choices=list(SHAPES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--whole", action="store_true", help="keep every layer and the whole vocabulary")
    parser.add_argument("--bfloat16", action="store_true", help="for every shape")
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2, help="the first of which warms up")
    args = parser.parse_args()
    changes = ({"cut": 1} if args.whole else {}) | ({"dtype": torch.bfloat16} if args.bfloat16 else {})
    for name in args.shapes:
        row = compare(replace(SHAPES[name], **changes), args.steps, device=args.device, prompts=args.prompts)
        print(report.table([row]), flush=True)


if __name__ == "__main__":
    main()
