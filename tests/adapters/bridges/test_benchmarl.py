import importlib
import math
import pickle
import sys

import mpe2  # noqa: F401 (it registers its games)
import numpy as np
import pettingzoo
import pytest
import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from marl_envs_adapters.bridges.benchmarl import MarlEnvsTask
from tests.adapters.bridges.envs import Echo, zoo
from tests.games import ScriptedGame

benchmarl = importlib.import_module("benchmarl")  # After the task, however the imports above are sorted.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def experiment(task, folder, algorithm="Mappo", model="Mlp", **settings):
    config = benchmarl.experiment.ExperimentConfig.get_from_yaml()
    sizes = {"collected_frames_per_batch": 16, "n_envs_per_worker": 2}
    vars(config).update(
        {f"{kind}_policy_{name}": size for kind in ("on", "off") for name, size in sizes.items()},
        on_policy_n_minibatch_iters=1,
        on_policy_minibatch_size=16,
        off_policy_n_optimizer_steps=1,
        off_policy_train_batch_size=8,
        off_policy_memory_size=64,
        max_n_frames=32,
        evaluation_interval=32,
        evaluation_episodes=2,
        render=False,
        loggers=[],
        save_folder=str(folder),
        **settings,
    )
    algorithm = getattr(benchmarl.algorithms, f"{algorithm}Config").get_from_yaml()
    model = getattr(benchmarl.models, f"{model}Config").get_from_yaml()
    return benchmarl.experiment.Experiment(task, algorithm, model, seed=0, config=config)


def team():
    """One reward at the root, integer observations and nested info."""
    seen = {
        ("a", "observation"): me.Bounded(0, 9, (2, 3), torch.int8),
        ("a", "info", "hits", "head"): me.Unbounded((2,)),
    }
    return Echo(
        seen, {("a", "action"): me.Categorical(2, (2,))}, {("reward",): me.Unbounded((1,))}, nodes={("a",): (2,)}
    )


RUNS = {
    "vmas": (lambda: MarlEnvsTask("vmas:simple_tag", 4), "Mappo", "Mlp"),
    "recurrent": (lambda: MarlEnvsTask("pettingzoo:mpe/simple_spread", 4), "Ippo", "Gru"),
    "masks and deaths": (
        lambda: MarlEnvsTask(lambda: PettingZooEnv(ScriptedGame(masks="info", deaths={"agent_0": 2}, state=True)), 4),
        "Qmix",
        "Mlp",
    ),
    "team reward": (lambda: MarlEnvsTask(team, 4), "Mappo", "Mlp"),
    "batch factory": (lambda: MarlEnvsTask(lambda num_envs: me.make("vmas:balance", num_envs), 4), "Maddpg", "Mlp"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_an_experiment_trains(name, tmp_path):
    task, algorithm, model = RUNS[name]
    run = experiment(task(), tmp_path, algorithm, model)
    before = [weight.clone() for weight in run.policy.parameters()]
    run.run()
    assert run.total_frames == 32 and math.isfinite(run.mean_return)
    assert not all(map(torch.equal, before, run.policy.parameters()))


@pytest.mark.slow
def test_mappo_reports_the_raw_games_return_and_resumes(tmp_path):
    class Keep(benchmarl.experiment.callback.Callback):
        def on_batch_collected(self, batch):
            self.batch = batch.clone()

    run = experiment(MarlEnvsTask("pettingzoo:mpe/simple_spread", 4), tmp_path, checkpoint_at_end=True)
    run.callbacks.append(kept := Keep())
    run.run()
    returns = []
    for episode in kept.batch.reshape(4, 4):
        game = pettingzoo.make("parallel", "mpe/simple_spread")
        game.reset()
        world, first = game.unwrapped.world, episode["agents", "observation"][0].double().numpy()
        for agent, seen in zip(world.agents, first, strict=True):
            agent.state.p_pos = seen[2:4].copy()
        for landmark, offset in zip(world.landmarks, first[0, 4:10].reshape(3, 2), strict=True):
            landmark.state.p_pos = first[0, 2:4] + offset
        moves = [dict(zip(game.agents, row, strict=True)) for row in episode["agents", "action"].tolist()]
        returns.append(sum(np.mean(list(game.step(actions)[1].values())) for actions in moves))
    assert run.mean_return == pytest.approx(np.mean(returns), abs=1e-4)
    resumed = benchmarl.experiment.Experiment.reload_from_file(str(next(tmp_path.glob("*/checkpoints/*.pt"))))
    assert resumed.total_frames == 32 and all(map(torch.equal, resumed.policy.parameters(), run.policy.parameters()))
    resumed.close()


def test_the_env_decides_the_kind_of_action_and_the_task_pickles():
    for continuous in (False, True):
        task = MarlEnvsTask("pettingzoo:mpe/simple_spread", 4, continuous_actions=continuous)
        task = pickle.loads(pickle.dumps(task))
        assert (task.supports_continuous_actions(), task.supports_discrete_actions()) == (continuous, not continuous)
    assert task.name == "pettingzoo_mpe_simple_spread"


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("gym:CartPole-v1", {}, "groups of agents"),
        (zoo, {"batch_size": (3,)}, "parameter num_envs"),
        (zoo, {}, "directly under the root"),
        ("vmas:balance", {"seed": 1}, "comes from BenchMARL"),
        (None, {}, "an id or a factory"),
    ],
)
def test_what_benchmarl_cannot_train_is_refused(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MarlEnvsTask(env, 4, **options).supports_discrete_actions()


def test_importing_the_task_leaves_torchrl_as_it_was():
    modules = [vars(module) for name, module in sys.modules.items() if name.partition(".")[0] == "torchrl"]
    q_values = {own["QValueModule"] for own in modules if "QValueModule" in own}
    assert q_values == {benchmarl.algorithms.iql.QValueModule.func}
    assert not any("SyncDataCollector" in own for own in modules)
