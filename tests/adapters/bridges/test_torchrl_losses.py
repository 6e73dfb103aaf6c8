"""Our collector's batches go into TorchRL's estimators, losses and buffers as they are."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, MAPPOLoss
from torchrl.objectives.value import GAE, MultiAgentGAE

import marl_envs as me
from tests.scripted import Arena, assert_same

KEYS = {name: ("agents", name) for name in ("reward", "done", "terminated", "advantage", "value_target")}
KEYS["value"] = ("agents", "state_value")
ENVS = {
    "nobody dies": lambda: Arena((2,), lives=(99, 99), limit=(3, 5), noise=0.5),
    "deaths": lambda: Arena((2,), limit=(3, 5), noise=0.5, respawn=False),
    "respawns": lambda: Arena((2,), limit=(3, 5), noise=0.5),
}


def collected(name):
    torch.manual_seed(0)
    logits = TensorDictModule(torch.nn.Linear(1, 3), [("agents", "observation")], [("agents", "logits")])
    actor = ProbabilisticActor(
        logits,
        in_keys={"logits": ("agents", "logits")},
        out_keys=[("agents", "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(torch.nn.Linear(1, 1), [("agents", "observation")], [KEYS["value"]])
    env = ENVS[name]()
    env.set_seed(0)
    return actor, critic, next(me.Collector(env, actor, frames_per_batch=24))


@pytest.mark.parametrize("estimator", [GAE, MultiAgentGAE])
@pytest.mark.parametrize("name", ENVS)
def test_torchrls_gae_agrees_with_ours_wherever_an_agent_acts(name, estimator):
    _, critic, batch = collected(name)
    gae = estimator(gamma=0.9, lmbda=0.8, value_network=critic)
    gae.set_keys(**KEYS)
    theirs = gae(batch)["agents"]
    ours = me.learn.gae(batch.clone(), "agents", gamma=0.9, lmbda=0.8)["agents"]
    assert ours["mask"].all() == (name != "deaths")
    for key in ("advantage", "value_target"):
        torch.testing.assert_close(theirs[key][ours["mask"]], ours[key][ours["mask"]])


@pytest.mark.parametrize("kind", [ClipPPOLoss, MAPPOLoss])
@pytest.mark.parametrize("name", ENVS)
def test_torchrls_losses_have_the_values_worked_out_from_the_batch(name, kind):
    actor, critic, batch = collected(name)
    loss = kind(actor, critic, normalize_advantage=False, loss_critic_type="l2")
    loss.set_keys(action=("agents", "action"), **KEYS)
    loss.make_value_estimator(gamma=0.9, lmbda=0.8)
    loss.loss_mask_key = ("agents", "mask")
    terms = loss(batch)

    with torch.no_grad():
        critic(batch), critic(batch["next"])
    agents = me.learn.gae(batch, "agents", gamma=0.9, lmbda=0.8)["agents"]
    advantage = agents["advantage"][agents["mask"]]
    # The actor has not changed since it acted, so every probability ratio is 1.
    torch.testing.assert_close(terms["loss_objective"], -advantage.mean())
    torch.testing.assert_close(terms["loss_critic"], advantage.square().mean())
    (terms["loss_objective"] + terms["loss_critic"]).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in loss.parameters())


def test_a_replay_buffer_keeps_our_rows():
    rows = collected("respawns")[2].reshape(-1)
    buffer = ReplayBuffer(storage=LazyTensorStorage(len(rows)))
    buffer.extend(rows)
    assert_same(buffer[:], rows)
