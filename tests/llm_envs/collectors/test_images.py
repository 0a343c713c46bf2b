"""Images from the prompt to the loss: on the real SmolVLM, across kills, and across Ray."""

import io
import signal
import subprocess
import sys

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from llm_data import ImageError, Trajectories, score
from llm_data.files import read_trajectories, write_trajectories
from llm_envs import ChatEnv, Sampling, TransformersPolicy, evaluate
from llm_replay import LazyMemmapStorage, ReplayBuffer
from tests.llm_envs.collectors.image_runs import assert_pictured, pictured_env, scripted_policy, train
from tests.vision import SMOLVLM, camera_files, plain_log_probs, smolvlm

pytestmark = pytest.mark.slow


@torch.no_grad()
def test_smolvlm_is_trained_on_what_it_sampled(tmp_path):
    model, processor = smolvlm()
    photo, shown = camera_files()["exif 6"]
    (tmp_path / "photo.jpg").write_bytes(photo)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "<image>Describe it.", "images": ["photo.jpg"]}')
    red = Image.new("RGB", (90, 60), "red")
    later = [
        {"role": "user", "content": [{"type": "image", "image": red}, {"type": "text", "text": "<image>?"}]}
    ]
    env = ChatEnv(tmp_path / "prompts.jsonl", user=lambda messages, _: later if len(messages) == 2 else None)
    policy = TransformersPolicy(model, processor, Sampling(max_new_tokens=8, temperature=0.8))
    with ReplayBuffer(LazyMemmapStorage(16, path=tmp_path / "store")) as buffer:
        buffer.extend(evaluate(env, policy, group_size=2))
        write_trajectories(buffer, tmp_path / "rows.parquet")
    batch = read_trajectories(tmp_path / "rows.parquet")
    assert len(batch) == 2 and len(batch.columns()["files.digest"]) == 2
    assert batch.images[1][0].size == shown.shape[1::-1] != Image.open(io.BytesIO(photo)).size
    assert batch.images[1][1] == red

    scored = score(model, batch, processor=processor).log_probs
    gaps = [
        (scored - other).abs().max()
        for other in (batch.tokens.log_probs, plain_log_probs(model, processor, batch))
    ]
    print(f"score is within {gaps[0]:.1e} of the sampler, and {gaps[1]:.1e} of the model's own forward")
    assert max(gaps) < 1e-3
    with pytest.raises(ImageError, match="settings differ"):
        score(model, batch, processor=AutoProcessor.from_pretrained(SMOLVLM))


def test_a_run_on_pictures_that_is_killed_and_resumed_gives_the_batches_of_an_unbroken_one(tmp_path):
    (tmp_path / "unbroken").mkdir()
    for where in ["1:stored", "2:saving"]:
        command = [sys.executable, "-m", "tests.llm_envs.collectors.image_runs", tmp_path, where]
        assert subprocess.run(command, timeout=300).returncode == -signal.SIGKILL
    for resumed, unbroken in zip(train(tmp_path), train(tmp_path / "unbroken"), strict=True):
        (ids, log_probs, info), (expected_ids, expected_log_probs, expected_info) = resumed, unbroken
        assert (ids, info) == (expected_ids, expected_info)
        # Which second turns share a forward pass depends on timing, and that moves the last digits.
        torch.testing.assert_close(log_probs, expected_log_probs, atol=1e-4, rtol=0)


def test_pictures_cross_ray():
    from llm_envs.cluster import RayCollector
    from llm_replay.cluster import RayBuffer
    from tests.ray_cluster import local_cluster

    def new_buffer():
        return ReplayBuffer(LazyMemmapStorage(64))

    with (
        local_cluster(),
        RayCollector(pictured_env(), [scripted_policy], group_size=2, groups_per_batch=2) as pool,
    ):
        batches = [next(pool), next(pool)]
        with RayBuffer(new_buffer) as buffer:
            for batch in batches:
                buffer.extend(batch)
            assert buffer[:] == Trajectories.cat(batches)
            assert_pictured(buffer[:])
