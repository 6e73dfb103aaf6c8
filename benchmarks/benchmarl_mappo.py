"""BenchMARL's MAPPO as a script for `marl-envs sweep`. It takes the flags of `marl-envs train mappo`.

The env, the batch, the epochs, the widths and PPO's constants follow them, and it is scored on the same episodes.
The rest is BenchMARL's: a constant learning rate, and no scaling of inputs or values. A stopped run starts afresh.
"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

import marl_envs as me
from marl_envs import baselines
from marl_envs.cli.training import parse
from marl_envs_adapters.bridges.benchmarl import MarlEnvsTask

# isort: split
from benchmarl.algorithms import MappoConfig
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig


class PayEveryone(me.Transform):
    """Gives each agent the root's reward in place of its own, which BenchMARL would train on."""

    def setup(self, specs: me.EnvSpecs) -> None:
        self.keys = [(*group, "reward") for group in specs.groups]

    def on_step(self, td: TensorDictBase) -> None:
        for key in self.keys:
            td[key] = td["reward"].unsqueeze(-2).expand_as(td[key]).clone()


class Evaluations(Callback):
    """Writes evaluations.json, with the `return` and the `sampled_return` of our own trainer."""

    def __init__(self, args: baselines.Settings) -> None:
        super().__init__()
        self.args, self.records = args, []

    def on_train_end(self, training_td: TensorDictBase | None, group: str) -> None:
        frames, groups = self.experiment.total_frames, list(self.experiment.group_map)
        if group == groups[-1] and len(self.records) <= frames * self.args.evaluations // self.args.frames:
            greedy, sampled = (self.returns(kind) for kind in (ExplorationType.DETERMINISTIC, ExplorationType.RANDOM))
            seconds = time.process_time()
            self.records.append({"frames": frames, "seconds": seconds, "return": greedy, "sampled_return": sampled})
            (self.args.out / "evaluations.json").write_text(json.dumps(self.records))

    def returns(self, exploration: ExplorationType) -> list[float]:
        args, groups = self.args, self.experiment.group_map

        def policy(td: TensorDictBase) -> TensorDictBase:
            seen = td.update({(group, "observation"): td[group, "observation"].float() for group in groups})
            return self.experiment.policy(seen)

        env = baselines.make_test_env(args, min(args.eval_episodes, args.num_envs))
        env = me.TransformedEnv(env, me.ClipAction()) if self.experiment.continuous_actions else env
        with env, set_exploration_type(exploration):
            episodes = me.evaluate(env, policy, args.eval_episodes, seed=args.seed + 1000)
        paid = [episodes["return"]] if args.team_reward else [episodes[group, "return"].flatten(1) for group in groups]
        return torch.cat(paid, 1).mean(1).tolist()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(["mappo", *(sys.argv[1:] if argv is None else argv)])
    frames = args.num_envs * args.steps
    args.frames -= args.frames % frames

    def build(num_envs: int) -> me.EnvBase:
        env = baselines.make_env(args, num_envs, args.seed)
        return me.TransformedEnv(env, PayEveryone()) if args.team_reward else env

    config, algorithm = ExperimentConfig.get_from_yaml(), MappoConfig.get_from_yaml()
    config.sampling_device = config.train_device = config.buffer_device = args.device
    config.max_n_frames, config.lr, config.gamma, config.clip_grad_val = args.frames, args.lr, args.gamma, 1.0
    config.on_policy_n_envs_per_worker, config.on_policy_collected_frames_per_batch = args.num_envs, frames
    config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = args.epochs, frames // args.minibatches
    config.share_policy_params = algorithm.share_param_critic = not args.separate
    config.evaluation, config.render, config.create_json, config.loggers = False, False, False, []
    algorithm.lmbda, algorithm.clip_epsilon, algorithm.entropy_coef = args.lmbda, args.clip, args.entropy
    with build(1) as env:
        axes = env.observation_spec[next(iter(env.group_map)), "observation"].ndim - 2
    layers = {"layer_class": torch.nn.Linear, "activation_class": torch.nn.ReLU}
    model = MlpConfig(num_cells=[args.hidden] * 2, num_feature_dims=axes, **layers)

    args.out.mkdir(parents=True, exist_ok=True)
    evaluations = Evaluations(args)
    with tempfile.TemporaryDirectory() as config.save_folder:
        task = MarlEnvsTask(build, args.eval_steps)
        experiment = Experiment(task, algorithm, model, args.seed, config, callbacks=[evaluations])
        evaluations.on_train_end(None, list(experiment.group_map)[-1])
        experiment.run()


if __name__ == "__main__":
    main()
