"""Divergences from a teacher, against torch's own on both models' full logits."""

import copy

import pytest
import torch
from tokenizers import Tokenizer, models
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from llm_data import Trajectories, backward, distillation_loss, score
from llm_data.scoring import head
from tests.llm_data.scoring.models import (
    WORDS,
    assert_same_gradient,
    flat_gradient,
    forest,
    gradient,
    plain_logits,
    plain_scores,
    tiny_model,
    weighted,
    with_lists,
)
from tests.llm_data.scoring.test_routes import mixture, recorded
from tests.llm_data.scoring.test_support import lora_on_the_head, masked_softmax, with_sets
from tests.vision import image_batch, image_row, picture, tiny_processor, tiny_vision_model

KINDS = ["reverse_kl", "forward_kl", "jsd"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 1000)
    monkeypatch.setattr("llm_data.scoring.divergence.block_tokens", lambda _: 20)


def between(kind, student, teacher):
    """From two [n, outcomes] tensors of logits."""
    student, teacher = Categorical(logits=student), Categorical(logits=teacher.detach())
    if kind == "jsd":
        middle = Categorical((student.probs + teacher.probs) / 2)
        return (kl_divergence(student, middle) + kl_divergence(teacher, middle)) / 2
    return kl_divergence(student, teacher) if kind == "reverse_kl" else kl_divergence(teacher, student)


def full_form(kind, student, teacher, batch):
    temperature = batch.per_token(batch.rows.log_prob_temperature)[:, None]
    logits = (plain_logits(model, batch)[:, :WORDS] / temperature for model in (student, teacher))
    return between(kind, *logits) * batch.tokens.mask


def assert_exact(student, batch, expected, **keywords):
    mean = expected.sum() / batch.tokens.mask.sum()
    expected_gradients = [
        torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained(student), retain_graph=True)])
        for loss in (weighted(expected), mean)
    ]
    got = score(student, batch, **keywords).divergence
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert_same_gradient(gradient(student, weighted(got)), expected_gradients[0])
    student.zero_grad()
    metrics = backward(student, batch, distillation_loss, 40, **keywords)
    assert metrics["loss"] == pytest.approx(mean.item(), abs=1e-4) == metrics["divergence"]
    assert_same_gradient(flat_gradient(student), expected_gradients[1])


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("kind", KINDS)
def test_a_wider_teacher_with_a_padded_and_capped_head(kind):
    student, batch = tiny_model(), forest()
    teacher = tiny_model("gemma2", 1, hidden_size=48, vocab_size=WORDS + 20, final_logit_softcapping=4.0)
    teacher.set_attn_implementation("eager")  # SDPA drops attention's soft cap in transformers 5.17
    batch.rows.log_prob_temperature = torch.arange(len(batch)) % 2 * 0.3 + 0.7
    batch.rows.advantage = 0.0
    assert_exact(student, batch, full_form(kind, student, teacher, batch), teacher=teacher, divergence=kind)
    assert not flat_gradient(teacher).any()


def test_a_padded_student_under_checkpointing_still_gives_its_other_scores():
    student, teacher, batch = tiny_model(vocab_size=WORDS + 20), tiny_model(seed=1), forest()
    expected, others = full_form("reverse_kl", student, teacher, batch), plain_scores(student, batch)
    student.train().gradient_checkpointing_enable({"use_reentrant": True})
    assert_exact(student, batch, expected, teacher=teacher)
    scores = score(student, batch, teacher=teacher, entropy=True)
    torch.testing.assert_close((scores.log_probs, scores.entropy), others, atol=1e-4, rtol=0)
    got = gradient(student, weighted(scores.log_probs + scores.entropy))
    assert_same_gradient(got, gradient(student, weighted(sum(others))))


def test_the_base_model_teaches_its_adapter():
    student, batch = lora_on_the_head(), forest()
    assert_exact(
        student, batch, full_form("reverse_kl", student, tiny_model(), batch), teacher=student.disable_adapter
    )


@pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
def test_models_whose_heads_cannot_be_replaced():
    student, teacher, batch = tiny_model(), tiny_model(seed=1), forest()
    for model in (student, teacher):
        model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.sin() * 3))
    assert_exact(student, batch, full_form("jsd", student, teacher, batch), teacher=teacher, divergence="jsd")


@torch.no_grad()
def test_kept_sets_and_routes_are_the_students_alone():
    student, teacher, (batch, sets) = mixture("mixtral"), tiny_model(seed=1), with_sets(forest()[:4])
    scores = score(student, recorded(student, batch), teacher=teacher)
    torch.testing.assert_close(scores.log_probs, masked_softmax(student, batch, sets)[0], atol=1e-4, rtol=0)
    expected = full_form("reverse_kl", student, teacher, batch)
    torch.testing.assert_close(scores.divergence, expected, atol=1e-4, rtol=0)


def test_a_teacher_with_a_hint_for_each_row():
    model, batch = tiny_model(), forest()
    prompts, lists = [[7, 8 + row % 5] * (1 + row % 3) for row in range(len(batch))], batch.to_lists()
    rests = list(zip(prompts, lists["ids"], lists["mask"], batch.rows.prompt_length.tolist(), strict=True))
    hinted = Trajectories.from_lists(
        [prompt + ids[start:] for prompt, ids, _, start in rests],
        [[False] * len(prompt) + mask[start:] for prompt, _, mask, start in rests],
    )
    masked = between("reverse_kl", *(plain_logits(model, x)[x.tokens.mask] for x in (batch, hinted)))
    expected = torch.zeros(len(batch.tokens)).masked_scatter(batch.tokens.mask, masked)
    assert_exact(model, batch, expected, teacher=model, teacher_prompts=prompts)
    shares = (
        backward(model, batch, distillation_loss, teacher=model, teacher_prompts=prompts, shard=(rank, 2))
        for rank in range(2)
    )
    assert sum(share["loss"] for share in shares) / 2 == pytest.approx(masked.mean().item(), abs=1e-4)
    for wrong, problem in (
        (prompts[1:], "for each of 12 rows"),
        (["a hint"] * 12, "row 0: a prompt is a list"),
    ):
        with pytest.raises(ValueError, match=problem):
            score(model, batch, teacher=model, teacher_prompts=wrong)


@torch.no_grad()
def test_a_hint_before_an_image():
    processor, model = tiny_processor("qwen2_5_vl"), tiny_vision_model("qwen2_5_vl")
    prompt, rest = ["See", picture(0), "?"], [[5, 6], "and", picture(1), [7]]
    batch, hinted = (image_batch(processor, [[*hint, *prompt, *rest]]) for hint in ([], ["A hint."]))
    states = (
        score(model, x, processor=processor, hidden=True).hidden[x.tokens.mask] for x in (batch, hinted)
    )
    expected = between("reverse_kl", *map(model.lm_head, states))
    prompts = [image_row(processor, ["A hint.", *prompt])[0]]
    got = score(model, batch, processor=processor, teacher=model, teacher_prompts=prompts).divergence
    torch.testing.assert_close(got[batch.tokens.mask], expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="row 0: it lacks the placeholders of image 0"):
        score(model, batch, processor=processor, teacher=model, teacher_prompts=[[5, 6]])


def with_top_k(batch, teacher, sizes):
    tops = [x.topk(k) for x, k in zip(plain_logits(teacher, batch).log_softmax(-1), sizes, strict=True)]
    return with_lists(batch, "teacher", *([top[part].tolist() for top in tops] for part in (1, 0))), tops


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_top_k_has_its_remaining_mass_as_one_more_outcome(kind):
    student, batch = tiny_model(), forest()
    batch, tops = with_top_k(batch, tiny_model(seed=1), [1 + token % 7 for token in range(len(batch.tokens))])

    def with_rest(probabilities):
        return torch.cat([probabilities, 1 - probabilities.sum(0, keepdim=True)]).log()

    ours = plain_logits(student, batch).softmax(-1)
    each = [
        between(kind, with_rest(x[top.indices]), with_rest(top.values.exp()))
        for x, top in zip(ours, tops, strict=True)
    ]
    batch.rows.log_prob_temperature = 0.5  # the teacher's log-probs are at 1 all the same
    assert_exact(student, batch, torch.stack(each) * batch.tokens.mask, divergence=kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_top_k_of_the_whole_vocabulary_is_the_teacher_itself(kind):
    student, teacher, batch = tiny_model(), tiny_model(seed=1), forest()[:3]
    batch, _ = with_top_k(batch, teacher, [WORDS] * len(batch.tokens))
    assert_exact(student, batch, full_form(kind, student, teacher, batch), divergence=kind)


def test_under_autocast_and_with_no_rows():
    student, teacher, batch = tiny_model(), tiny_model(seed=1), forest()
    with torch.autocast("cpu", torch.bfloat16):
        got = score(student, batch, teacher=teacher).divergence
    expected = full_form("reverse_kl", student, teacher, batch)
    assert got.dtype == torch.float32
    assert_same_gradient(gradient(student, got.sum()), gradient(student, expected.sum()), 0.1)
    for keywords in ({"teacher": teacher}, {"divergence": "jsd"}):
        assert not gradient(student, score(student, batch[:0], **keywords).divergence.sum()).any()


def test_what_has_no_teacher_is_refused():
    model, batch = tiny_model(), Trajectories.from_lists([[5, 6]], [[False, True]])
    with pytest.raises(ValueError, match="Unknown divergence 'kl'"):
        score(model, batch, teacher=model, divergence="kl")
    with pytest.raises(ValueError, match=r"needs scores\.divergence"):
        backward(model, batch, distillation_loss)
    with pytest.raises(ValueError, match="Row 0, token 1: it has no teacher's top-k"):
        score(model, batch, divergence="jsd")
    with pytest.raises(ValueError, match="add up to more than 1"):
        score(model, with_lists(batch, "teacher", [[], [1, 2]], [[], [-0.1, -0.1]]), divergence="jsd")


def test_a_teacher_with_another_tokenizer_is_refused(tmp_path):
    def saved(name, words, **options):
        vocabulary = {word: index for index, word in enumerate(words)}
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.WordLevel(vocabulary, words[0]))
        )
        tokenizer.save_pretrained(tmp_path / name)
        tiny_model(**options).save_pretrained(tmp_path / name)
        return AutoModelForCausalLM.from_pretrained(tmp_path / name), tokenizer

    (student, ours), batch = saved("student", "abcd"), forest()[:1]
    other, theirs = saved("other", "abdc")
    with pytest.raises(ValueError, match="id 2 is 'c' to the student and 'd' to the teacher"):
        score(student, batch, teacher=other)
    score(student, batch, teacher=saved("instruct", "abcde", bos_token_id=3, eos_token_id=4)[0])

    with pytest.raises(ValueError, match="300 ids and the teacher 1000"):
        score(student, batch, teacher=tiny_model(vocab_size=1000))
    unsaved = tiny_model(bos_token_id=3, eos_token_id=4)
    with pytest.raises(ValueError, match=r"with the ids \[1, 2\] and \[3, 4\].*pass tokenizers="):
        score(student, batch, teacher=unsaved)
    score(student, batch, teacher=unsaved, tokenizers=(ours, copy.deepcopy(ours)))
    with pytest.raises(ValueError, match="tokenizer differs"):
        score(student, batch, teacher=tiny_model(), tokenizers=(ours, theirs))
