"""TorchRL's classic losses train from our buffer, as they would from its own."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from llm_replay import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer

modules = pytest.importorskip("torchrl.modules")
objectives = pytest.importorskip("torchrl.objectives")
specs = pytest.importorskip("torchrl.data")

STATE, ACTION, STEPS = 3, 2, 32


def plain_actor():
    return modules.Actor(nn.Linear(STATE, ACTION), spec=specs.Bounded(-1, 1, (ACTION,)))


def random_actor():
    net = nn.Sequential(nn.Linear(STATE, 2 * ACTION), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=specs.Bounded(-1, 1, (ACTION,)),
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )


def critic():
    return modules.ValueOperator(modules.MLP(STATE + ACTION, 1, num_cells=[8]), ["observation", "action"])


LOSSES = {
    "DQN": lambda: objectives.DQNLoss(
        modules.QValueActor(nn.Linear(STATE, ACTION), spec=specs.OneHot(ACTION))
    ),
    "DDPG": lambda: objectives.DDPGLoss(plain_actor(), critic()),
    "SAC": lambda: objectives.SACLoss(random_actor(), critic()),
    "REDQ": lambda: objectives.REDQLoss(random_actor(), critic(), num_qvalue_nets=3),
    "TD3": lambda: objectives.TD3Loss(plain_actor(), critic(), bounds=(-1, 1)),
    "CQL": lambda: objectives.CQLLoss(random_actor(), critic()),
    "IQL": lambda: objectives.IQLLoss(random_actor(), critic(), modules.ValueOperator(nn.Linear(STATE, 1))),
}


def transitions(discrete):
    action = (
        torch.eye(ACTION)[torch.randint(ACTION, (STEPS,))] if discrete else torch.rand(STEPS, ACTION) - 0.5
    )
    done = torch.rand(STEPS, 1) < 0.2
    following = {"observation": torch.randn(STEPS, STATE), "reward": torch.randn(STEPS, 1), "done": done}
    step = {
        "observation": torch.randn(STEPS, STATE),
        "action": action,
        "next": following | {"terminated": done},
    }
    return TensorDict(step, [STEPS])


def total(loss, batch):
    torch.manual_seed(0)
    return sum(value for key, value in loss(batch).items() if key.startswith("loss"))


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_takes_a_step_from_our_buffer(name, storage):
    torch.manual_seed(0)
    loss, data = LOSSES[name](), transitions(discrete=name == "DQN")
    targets = objectives.SoftUpdate(loss, tau=0.1)
    with ReplayBuffer(storage(STEPS), seed=0) as buffer:
        buffer.extend(data)
        batch, keys, _ = buffer.draw(8)
    value = total(loss, batch)
    assert value.item() == pytest.approx(total(loss, data[keys]).item())

    before = nn.utils.parameters_to_vector(loss.parameters()).detach()
    value.backward()
    torch.optim.SGD(loss.parameters(), lr=0.1).step()
    targets.step()
    after = nn.utils.parameters_to_vector(loss.parameters())
    assert after.isfinite().all() and not after.equal(before)
