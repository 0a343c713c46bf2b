"""What ``score``, ``gather_scores`` and ``pack`` promise about their results and their input."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data import Trajectories, gather_scores, pack, policy_loss, score, sft_loss
from tests.llm_data.scoring.models import (
    WORDS,
    assert_same_gradient,
    forest,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)

pytestmark = pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
ROWS = st.lists(st.lists(st.tuples(st.integers(3, 4), st.booleans()), max_size=8), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def replies(*rows, prompt=1):
    return Trajectories.from_lists(list(rows), [[i >= prompt for i in range(len(row))] for row in rows])


def constant_model(logits):
    """A transformers model that gives the same logits everywhere."""
    model = tiny_model("phi", vocab_size=len(logits), eos_token_id=1)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor(logits)
    return model


@given(ROWS)
def test_any_rows_and_masks_score_as_they_do_alone(model, rows):
    rows = [[(3, False), *row] for row in rows]
    batch = Trajectories.from_lists([[i for i, _ in r] for r in rows], [[m for _, m in r] for r in rows])
    with torch.no_grad():
        torch.testing.assert_close(score(model, batch).log_probs, plain_scores(model, batch)[0])


def test_the_pretrained_model_agrees_with_its_own_forward(smollm, tokenizer):
    prompt = tokenizer.encode("Which is a country: banana or Brazil?")
    answers = [tokenizer.encode(text) for text in (" Brazil is.", " Brazil", " A banana")]
    batch = replies(*(prompt + answer for answer in answers), prompt=len(prompt))
    batch.rows.log_prob_temperature = torch.tensor([0.7, 0.7, 1.0])
    with torch.no_grad():
        expected = plain_scores(smollm, batch)[0]
        torch.testing.assert_close(score(smollm, batch).log_probs, expected, atol=1e-4, rtol=0)


def test_only_the_prefixes_that_predict_something_run_and_each_once(model):
    batch = Trajectories.from_lists([[4, 5, 6, 7, 9, 9], [4, 5, 8, 7]], [[0, 0, 1, 1, 0, 0], [0, 0, 1, 1]])
    score(model, batch)
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].tolist())):
        score(model, batch)
    assert seen == [[[4, 5, 6, 8]]]


def test_the_temperature_is_the_one_that_the_log_probs_reflect():
    batch = replies([0, 1], [0, 1])
    batch.rows.temperature = torch.tensor([0.5, 0.5])
    batch.rows.log_prob_temperature = torch.tensor([0.5, 1.0])
    log_probs = score(constant_model([0.0, math.log(2)]), batch).log_probs
    assert log_probs.tolist() == pytest.approx([0, math.log(0.8), 0, math.log(2 / 3)])


def test_an_unknown_temperature_is_scored_at_one():
    batch = replies([0, 1], [0, 1])
    batch.rows.log_prob_temperature = torch.tensor([0.5, math.nan])
    log_probs = score(constant_model([0.0, math.log(2)]), batch).log_probs
    assert log_probs.tolist() == pytest.approx([0, math.log(0.8), 0, math.log(2 / 3)])


def test_the_first_token_of_a_reply_and_its_stop_token_are_scored():
    odds = [0.125, 0.25, 0.5, 0.125]
    log_probs = score(constant_model([math.log(p) for p in odds]), replies([0, 3, 2, 1], prompt=2)).log_probs
    assert log_probs.tolist() == pytest.approx([0, 0, math.log(0.5), math.log(0.25)])


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("log_prob_top_k", 2, "top-k"),
        ("log_prob_top_p", 0.9, "top-p"),
        ("log_prob_temperature", 0, "positive"),
    ],
)
def test_log_probs_that_are_no_full_softmax_are_refused(model, field, value, message):
    batch = replies([4, 5], [4, 6])
    getattr(batch.rows, field)[1] = value
    with pytest.raises(ValueError, match=f"Row 1: .*{message}"):
        score(model, batch)


def test_a_masked_first_token_is_refused(model):
    with pytest.raises(ValueError, match="Row 1: its first token"):
        score(model, Trajectories.from_lists([[4, 5], [4, 5]], [[0, 1], [1, 1]]))


def test_an_id_past_the_vocabulary_is_refused(model):
    with pytest.raises(ValueError, match=f"Row 1, token 1: it has id {WORDS}"):
        score(model, replies([4, 5], [4, WORDS]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {}), ("opt", {"ffn_dim": 8}), ("roberta", {"is_decoder": True, "max_position_embeddings": 13})],
)
def test_a_row_past_a_table_of_positions_is_refused(kind, options):
    model = tiny_model(kind, **{"max_position_embeddings": 12} | options)
    assert (score(model, replies([4] * 13)).log_probs[1:] < 0).all()  # the last token is not run
    with pytest.raises(ValueError, match="Row 1: it needs 13 positions, but the model has 12"):
        score(model, replies([4, 5], [4] * 14))


def test_a_rotary_model_runs_past_its_stated_positions():
    model, batch = tiny_model(max_position_embeddings=12, vocab_size=12), replies([4, 5, 6] * 6)
    torch.testing.assert_close(score(model, batch).log_probs, plain_scores(model, batch)[0])


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("mistral", {"sliding_window": 2}), ("mamba", {})]
)
def test_a_row_does_not_feel_its_neighbour(kind, options):
    model = tiny_model(kind, **options)
    alone = score(model, replies([5, 6])).log_probs
    for first in (3, 5, 9):
        torch.testing.assert_close(score(model, replies([first, 4], [5, 6])).log_probs[2:], alone)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.parametrize("rows", [0, 1])
def test_with_nothing_to_score_every_weight_gets_a_gradient_of_zero(kind, rows):
    model, batch = tiny_model(kind), replies([4, 5], prompt=2)[:rows]
    scores = score(model, batch, entropy=True)
    assert scores.log_probs.tolist() == scores.entropy.tolist() == [0] * 2 * rows
    scores.log_probs.sum().backward()
    assert all(not p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_hidden_states_are_those_before_each_token_and_after_each_row(kind):
    model, batch = tiny_model(kind), forest()
    scores = score(model, batch, hidden=True)
    rows = [model.base_model(torch.tensor([ids])).last_hidden_state[0] for ids in batch.to_lists()["ids"]]
    before = torch.cat([torch.nn.functional.pad(row[:-1], (0, 0, 1, 0)) for row in rows])
    torch.testing.assert_close(scores.hidden, before, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.last_hidden, torch.stack([row[-1] for row in rows]), atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.log_probs, score(model, batch).log_probs)
    assert_same_gradient(
        gradient(model, weighted(scores.hidden[:, 0])), gradient(model, weighted(before[:, 0]))
    )


def test_a_reference_model_scores_without_a_gradient(model):
    reference, batch = tiny_model("qwen3", seed=1), forest()
    scores = score(model, batch, reference=reference)
    torch.testing.assert_close(scores.ref_log_probs, plain_scores(reference, batch)[0])
    assert scores.log_probs.requires_grad
    assert not scores.ref_log_probs.requires_grad


@pytest.mark.parametrize("side", ["left", "right"])
def test_gathering_from_padded_logits_or_log_probs(model, side):
    batch = forest()
    batch.rows.log_prob_temperature = torch.linspace(0.5, 1.5, len(batch))
    padded = batch.to_padded(0, side=side)
    logits = model(input_ids=padded.tokens, attention_mask=padded.attention_mask).logits
    for given_values in (logits, logits.log_softmax(-1)):
        scores = gather_scores(given_values, batch, side=side, entropy=True)
        torch.testing.assert_close(
            (scores.log_probs, scores.entropy), plain_scores(model, batch), atol=1e-4, rtol=0
        )
    with pytest.raises(ValueError, match="fit neither"):
        gather_scores(logits[:, 1:], batch, side=side)


def test_the_packed_form_runs_in_transformers(model):
    batch = forest()
    packed = pack(batch)
    output = model(**packed.model_inputs(), labels=packed.labels)
    expected = plain_scores(model, batch)[0]
    torch.testing.assert_close(gather_scores(output.logits, batch).log_probs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, -expected[batch.tokens.mask].mean())


def test_the_packed_form_of_two_rows():
    packed = pack(replies([3, 4, 7], [5, 6]))
    assert packed.position_ids.tolist() == [[0, 1, 2, 0, 1]]
    assert packed.model_inputs()["seq_idx"].tolist() == [[0, 0, 0, 1, 1]]
    assert packed.labels.tolist() == [[-100, 4, 7, -100, 6]]
    assert (packed.cu_seqlens.tolist(), packed.cu_seqlens.dtype, packed.max_seqlen) == (
        [0, 3, 5],
        torch.int32,
        3,
    )


def test_rows_without_log_probs_train_at_temperature_one_and_give_no_ratio(model):
    batch = Trajectories.from_lists([[3, 4, 5, 6]], [[0, 0, 1, 1]], [[0, 0, -1.0, -2.0]])
    batch.rows.log_prob_temperature, batch.rows.log_prob_top_k, batch.rows.advantage = [0.5], [5], [1.0]
    before, plain = batch.clone(), batch.without_log_probs()
    plain.validate()
    expected = model(batch.tokens.ids[None], labels=torch.tensor([[-100, -100, 5, 6]])).loss
    torch.testing.assert_close(sft_loss(score(model, plain), plain).loss, expected)
    with pytest.raises(ValueError, match="no recorded log-prob"):
        policy_loss(score(model, plain), plain)
    assert batch == before


def test_the_reference_runs_with_dropout_off_and_keeps_its_mode(model):
    reference, batch = tiny_model(seed=1, attention_dropout=0.5), forest()
    expected = score(reference, batch).log_probs
    reference.train()
    torch.testing.assert_close(score(model, batch, reference=reference).ref_log_probs, expected)
    assert all(module.training for module in reference.modules())
