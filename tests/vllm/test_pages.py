"""The pages and the tutorial that need vLLM, in the process, as a server and inside Ray workers."""

import os
import sys
from runpy import run_path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.docs.pages import ROOT, VLLM_PAGES, run_page
from tests.ray_cluster import local_cluster
from tests.vllm.engines import free_port, in_new_process
from tests.vllm.training import largest_gap

VLLM_PAGE, CLUSTER_PAGE = VLLM_PAGES


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def model(model_folder, tmp_path, monkeypatch):
    """Loaded from its folder, so that it knows its name."""
    monkeypatch.chdir(tmp_path)
    return AutoModelForCausalLM.from_pretrained(model_folder)


def batches_of_the_page(page, folder):
    os.environ["MODEL"] = folder
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    names = run_page(page, model=model, tokenizer=tokenizer)
    return names["batch"], names["served"]


def test_the_page_on_vllm(model, tmp_path):
    page = tmp_path / VLLM_PAGE.name  # Port 8000 may be someone else's.
    page.write_text(VLLM_PAGE.read_text(encoding="utf-8").replace("8000", str(free_port())), encoding="utf-8")
    for batch in in_new_process(batches_of_the_page, page, model.name_or_path):
        assert batch.tokens.mask.any()
        assert largest_gap(model, batch) < 1e-4


def test_the_page_on_the_cluster(cluster, model, tokenizer):
    names = run_page(CLUSTER_PAGE, model=model, tokenizer=tokenizer)
    assert largest_gap(model, names["batch"]) < 1e-4
    first, second = (set(drawn.rows.group_id.tolist()) for drawn in names["drawn"])
    assert len(first) == len(second) == 1
    assert first | second == set(names["batch"].rows.group_id.tolist())


def test_the_tutorial_keeps_two_workers_up_to_date(cluster, model, model_folder, monkeypatch):
    script = str(ROOT / "docs/tutorials/vllm_ray.py")
    monkeypatch.setattr(sys, "argv", [script, "--model", str(model_folder), "--steps", "3"])
    names = run_path(script, run_name="__main__")
    latest, rollouts = names["latest"], names["rollouts"]
    assert latest.tokens.version[latest.tokens.mask].unique().tolist() == [3]
    assert max(names["gap"], largest_gap(names["model"], latest)) < 1e-4
    assert largest_gap(model, latest) > 1e-3  # The updates are large enough to tell.
    assert len(rollouts) == 3 * 2 * 4
    assert all(names["timings"][f"time/worker_{worker}/generate/tokens"] > 0 for worker in (0, 1))
