"""Images, kept sets, routes and teachers under DDP and FSDP2, where only one rank's rows may have them."""

import pytest
from torch.nn.parallel import DistributedDataParallel

from llm_data import Trajectories, backward, distillation_loss, reduce_loss, score
from tests.llm_data.scoring.models import assert_same_gradient, flat_gradient, forest, gradient, tiny_model
from tests.llm_data.scoring.test_distillation import with_top_k
from tests.llm_data.scoring.test_images import ROWS
from tests.llm_data.scoring.test_routes import mixture, recorded
from tests.llm_data.scoring.test_support import with_sets
from tests.ranks import fsdp, on_two_ranks
from tests.vision import image_batch, tiny_processor, tiny_vision_model

pytestmark = pytest.mark.slow


def likelihood(scores, batch):
    return reduce_loss(-scores.log_probs, batch)


def images(family):
    processor = tiny_processor(family)
    rows = image_batch(processor, ROWS[:4]), image_batch(processor, ROWS[4:])
    return tiny_vision_model(family), rows, likelihood, {"processor": processor}


def routes_and_sets():
    batch = with_sets(recorded(mixture("mixtral", seed=1), forest()[:6]))[0]
    return mixture("mixtral"), (batch, forest()[6:8]), likelihood, {}


def teacher():
    return tiny_model(), (forest()[:9], forest()[9:]), distillation_loss, {"teacher": tiny_model(seed=1)}


def top_k():
    batch = with_top_k(forest(), tiny_model(seed=1), [4] * len(forest().tokens))[0]
    return tiny_model(), (batch, batch[:0]), distillation_loss, {"divergence": "jsd"}


CASES = {
    "qwen": lambda: images("qwen2_5_vl"),
    "gemma": lambda: images("gemma3"),
    "smolvlm": lambda: images("idefics3"),
    "routes and sets": routes_and_sets,
    "teacher": teacher,
    "top-k": top_k,
}
RUNS = [(wrapper, budget) for wrapper in ("ddp", "fsdp") for budget in (20, 4096)]


def sharded(model):
    """Each layer is a unit, the tower's too."""
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    units = [m for m in model.modules() if type(m).__name__.endswith(("erLayer", "VisionBlock"))]
    return fsdp(model, *units)


def on_a_rank(rank):
    results = {}
    for name, case in CASES.items():
        for wrapper, budget in RUNS:
            model, rows, loss, keywords = case()
            if wrapper == "fsdp" and "teacher" in keywords:
                keywords["teacher"] = fsdp(keywords["teacher"], keywords["teacher"].lm_head)
            # Gemma's tower has a pooling head that the model never reads.
            unused = {"find_unused_parameters": name == "gemma"}
            model = sharded(model) if wrapper == "fsdp" else DistributedDataParallel(model, **unused)
            for _ in range(2):  # DDP notices a missing gradient at the next step
                model.zero_grad()
                backward(model, rows[rank], loss, budget, **keywords)
            results[name, wrapper, budget] = flat_gradient(model)
    return results


@pytest.fixture(scope="module")
def results():
    return on_two_ranks(on_a_rank)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_get_the_gradient_of_one(results, name):
    model, rows, loss, keywords = CASES[name]()
    batch = Trajectories.cat(rows)
    result = loss(score(model, batch, **keywords), batch)
    expected = gradient(model, getattr(result, "loss", result))
    for of_rank in results:
        for run in RUNS:
            assert_same_gradient(of_rank[name, *run], expected)
