"""Faults that need a model, planted in real rollouts: a tiny model's, and in slow runs pretrained ones'."""

import inspect
import json
import math
import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers import TemperatureLogitsWarper as Temperature
from transformers import TopKLogitsWarper as TopK
from transformers import TopPLogitsWarper as TopP

from llm_data import Trajectories, audit
from tests.llm_data.auditing.rollouts import in_bfloat16, perturbed, sample, tiny_model

slow = pytest.mark.slow
precisions = pytest.mark.parametrize("precision", ["float32", "bfloat16"])


@pytest.fixture(
    scope="module", params=["tiny", pytest.param("smollm", marks=slow), pytest.param("gpt2", marks=slow)]
)
def run(request, tokenizer):
    """Rollouts with their logits in both precisions. They are sampled inside every cut that a test plants."""
    if request.param == "gpt2":
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    elif request.param == "smollm":
        model = request.getfixturevalue("smollm")
    else:
        tokenizer = tokenizer.train_new_from_iterator([inspect.getsource(json.decoder)], vocab_size=1000)
        model = tiny_model(tokenizer)
    rollouts = sample(model, tokenizer, top_k=12, top_p=0.7, min_new_tokens=24)
    logits = {"float32": rollouts.logits(), "bfloat16": rollouts.logits(in_bfloat16(model))}
    return SimpleNamespace(rollouts=rollouts, model=model, tokenizer=tokenizer, logits=logits)


def recorded(run, precision="float32", *warpers):
    values = run.rollouts.log_probs(run.logits[precision], *warpers)
    return [[value if math.isfinite(value) else math.nan for value in row] for row in values]


def found(run, log_probs, replies=None, **options):
    report = audit(run.rollouts.batch(log_probs, replies), run.model, run.tokenizer, **options)
    return {finding.fault: finding for finding in report.findings if finding.fault != "missing_log_probs"}


@precisions
def test_clean_rollouts_give_no_finding(run, precision):
    batch = run.rollouts.batch(recorded(run, precision))
    report = audit(batch, run.model, run.tokenizer)
    assert report.findings == []
    assert torch.equal(report.gap.isnan(), ~batch.tokens.mask)
    assert (report.gap.nan_to_num().abs().max() < 1e-3) == (precision == "float32")


def test_the_usual_gap_between_two_engines_is_noise(run):
    rng = random.Random(0)
    assert not found(
        run, [[min(value + rng.gauss(0, 0.055), -1e-4) for value in row] for row in recorded(run)]
    )


def test_a_bfloat16_model_finds_nothing_in_float32_rollouts(run):
    assert audit(run.rollouts.batch(recorded(run)), in_bfloat16(run.model)).findings == []


@precisions
@pytest.mark.parametrize("step", [1, -1])
def test_a_shift_is_named_with_its_direction(run, precision, step):
    rows = recorded(run, precision)
    findings = found(run, [[*row[1:], 0.0] if step == 1 else [0.0, *row[:-1]] for row in rows])
    assert findings.keys() == {"shifted_log_probs"}
    assert findings["shifted_log_probs"].details["shift"] == step


@precisions
@pytest.mark.parametrize("temperature", [0.7, 1.3])
def test_another_temperature_is_measured(run, precision, temperature):
    findings = found(run, recorded(run, precision, Temperature(temperature)))
    assert findings.keys() == {"wrong_temperature"}
    assert findings["wrong_temperature"].details["temperature"] == pytest.approx(temperature, abs=0.03)


@pytest.mark.parametrize("run", ["tiny"], indirect=True)
def test_one_short_bfloat16_reply_is_enough_to_name_a_temperature(run):
    rows = [row[:10] for row in recorded(run, "bfloat16", Temperature(0.5))]
    batch = run.rollouts.batch(rows, [reply[:10] for reply in run.rollouts.replies])
    assert [finding.fault for finding in audit(batch[0], run.model).findings] == ["wrong_temperature"]


def test_a_stated_temperature_is_used_and_checked(run):
    batch = run.rollouts.batch(recorded(run, "bfloat16", Temperature(0.5)))
    batch.rows.log_prob_temperature = 0.5
    assert audit(batch, run.model).findings == []
    batch = run.rollouts.batch(recorded(run))
    batch.rows.log_prob_temperature = 0.5
    assert [finding.details["temperature"] for finding in audit(batch, run.model).findings] == [1]


@precisions
def test_top_k_is_measured(run, precision):
    findings = found(run, recorded(run, precision, TopK(12)))
    assert findings.keys() == {"top_k_log_probs"}
    # bfloat16 logits tie, and top-k keeps every word that ties with its last.
    assert (
        12 - 1 <= findings["top_k_log_probs"].details["top_k"] <= 12 + (4 if precision == "bfloat16" else 0)
    )


@precisions
def test_top_p_is_measured(run, precision):
    findings = found(run, recorded(run, precision, TopP(0.8)))
    assert findings.keys() == {"top_p_log_probs"}
    assert findings["top_p_log_probs"].details["top_p"] == pytest.approx(0.8, abs=0.03)


def test_temperature_and_top_k_together(run):
    findings = found(run, recorded(run, "float32", Temperature(1.2), TopK(50)))
    assert findings.keys() == {"wrong_temperature", "top_k_log_probs"}
    assert findings["top_k_log_probs"].details["top_k"] == pytest.approx(50, abs=2)


@precisions
def test_different_faults_in_one_batch_keep_their_own_rows(run, precision):
    rows = recorded(run, precision)
    rows[1] = [*rows[1][1:], -1.0]
    rows[4] = recorded(run, precision, Temperature(2.0))[4]
    named = {fault: finding.rows for fault, finding in found(run, rows).items()}
    assert named == {"shifted_log_probs": [1], "wrong_temperature": [4]}


def test_other_weights_are_named_unless_the_versions_say_so(run):
    other = run.rollouts.log_probs(run.rollouts.logits(perturbed(run.model, 0.12)))
    assert found(run, other).keys() == {"other_weights"}
    assert not found(run, other, noise=5.0)

    batch = run.rollouts.batch(other[:3] + recorded(run)[3:])
    assert [finding.fault for finding in audit(batch, run.model).findings] == ["other_weights"]
    batch.tokens.version = batch.per_token(torch.tensor([0, 0, 0, 1, 1, 1])).where(batch.tokens.mask, -1)
    report = audit(batch, run.model)
    assert report.findings == []
    assert any("another policy version" in reason for reason in report.skipped)


@precisions
def test_ids_that_were_not_the_sampled_ones_are_named_from_where_they_part(run, precision):
    replies, rows = list(run.rollouts.replies), recorded(run, precision)
    long = [
        (row, i)
        for row in range(6)
        for i in range(18, 7, -1)
        if len(run.tokenizer.decode(replies[row][i])) > 3
    ]
    split = dict(list(dict(long).items())[:2])  # two rows, each with its first long word past the start
    for row, at in split.items():
        reply = replies[row]
        text = run.tokenizer.decode(reply[at])
        pieces = run.tokenizer.encode(text[:2]) + run.tokenizer.encode(text[2:])
        replies[row] = (reply[:at] + pieces + reply[at + 1 :])[: len(reply)]
    findings = found(run, rows, replies)
    assert findings.keys() == {"retokenized_text"}
    assert findings["retokenized_text"].rows == list(split)
    assert findings["retokenized_text"].tokens[-1][1] == len(run.rollouts.prompts[row]) + at


def test_the_model_exposes_a_single_filled_zero(run):
    rows = recorded(run)
    at = min(range(1, len(rows[2])), key=rows[2].__getitem__)
    rows[2][at], start = 0.0, len(run.rollouts.prompts[2]) + at
    assert [(fault, finding.tokens) for fault, finding in found(run, rows).items()] == [
        ("zero_filled_log_probs", [(2, start, start + 1)])
    ]


def test_rows_that_say_they_are_renormalised_are_a_remark(run):
    batch = run.rollouts.batch(recorded(run, "float32", TopK(12)))
    batch.rows.log_prob_top_k = 12
    report = audit(batch, run.model)
    assert report.findings == []
    assert "renormalized_rows" in [remark.fault for remark in report.remarks]


def test_the_model_and_the_batch_are_left_as_they_were(tokenizer):
    model = tiny_model(tokenizer)
    rollouts = sample(model, tokenizer, size=1, length=6)
    batch = rollouts.batch(rollouts.log_probs(rollouts.logits()))
    before = batch.clone()
    model.train().lm_head.eval()
    assert audit(batch, model).findings == []
    assert (model.training, model.lm_head.training, batch == before) == (True, False, True)
    with pytest.raises(ValueError, match="Row 0 holds id 70000"):
        audit(Trajectories.from_lists([[1, 70_000]], [[0, 1]]), model)


def test_torchrls_first_log_prob_is_found_to_be_zero(run):
    policies = pytest.importorskip("torchrl.modules.llm.policies")
    from tensordict import TensorDict

    prompt = run.tokenizer.encode("Tell me about rivers.")
    run.tokenizer.pad_token = run.tokenizer.pad_token or run.tokenizer.eos_token
    wrapper = policies.TransformersWrapper(
        run.model,
        tokenizer=run.tokenizer,
        input_mode="tokens",
        pad_output=True,
        return_log_probs=True,
        generate_kwargs={"max_new_tokens": 10, "do_sample": True},
    )
    torch.manual_seed(0)
    with torch.no_grad():
        out = wrapper(
            TensorDict(
                tokens=policies.Tokens(prompt=torch.tensor([prompt] * 3), batch_size=[3]), batch_size=[3]
            )
        )
    replies = out["tokens"].response.tolist()
    batch = Trajectories.from_lists(
        [prompt + reply for reply in replies],
        [[False] * len(prompt) + [True] * len(reply) for reply in replies],
        [[0.0] * len(prompt) + row for row in out["log_probs"].response.tolist()],
    )
    for model in (None, run.model):
        (finding,) = audit(batch, model).findings
        assert finding.fault == "first_log_prob_zero"
        assert finding.tokens == [(row, len(prompt), len(prompt) + 1) for row in range(3)]
