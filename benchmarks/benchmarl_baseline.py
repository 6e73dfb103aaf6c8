"""BenchMARL's MADDPG, QMIX or VDN with our trainers' settings, as a script for `marl-envs sweep`.

It is scored as they are, by `evaluate` on the same episodes. A stopped run starts again from the beginning.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torchrl.envs import ExplorationType, set_exploration_type

import marl_envs as me
from marl_envs.option_texts import option_value
from marl_envs_adapters.bridges.benchmarl import MarlEnvsTask

# isort: split
from benchmarl.algorithms import MaddpgConfig, QmixConfig, VdnConfig
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig


class Settings(NamedTuple):
    """What our defaults come to in BenchMARL."""

    algorithm: type
    envs: int
    steps: int  # Of each env in a batch.
    updates: int  # After each batch.
    batch: int  # Frames in an update.
    keep: int  # Frames in the buffer.
    gamma: float
    tau: float


# BenchMARL's QMIX samples transitions, and here has no memory. An update takes as many frames as one of ours can.
ALGORITHMS = {
    "maddpg": Settings(MaddpgConfig, envs=60, steps=5, updates=15, batch=128, keep=100_000, gamma=0.9, tau=0.02),
    "qmix": Settings(QmixConfig, envs=32, steps=50, updates=12, batch=800, keep=50_000, gamma=0.95, tau=0.05),
}
ALGORITHMS["vdn"] = ALGORITHMS["qmix"]._replace(algorithm=VdnConfig)


class Evaluations(Callback):
    """Writes evaluations.json. The return is the agents' mean for MADDPG and else their sum, as ours is."""

    def __init__(self, args: argparse.Namespace, options: dict, envs: int) -> None:
        super().__init__()
        self.args, self.options, self.envs, self.records, self.started = args, options, envs, [], time.process_time()

    def on_train_end(self, training_td: object = None, group: str = "") -> None:
        args, frames = self.args, self.experiment.total_frames
        while len(self.records) <= min(frames / args.frames, 1) * args.evaluations:
            env = me.make(args.env, num_envs=self.envs, device=args.device, **self.options)
            with me.TransformedEnv(env, me.StepCounter(args.max_steps)) as limited:
                with set_exploration_type(ExplorationType.DETERMINISTIC):
                    scores = me.evaluate(limited, self.experiment.policy, args.eval_episodes, seed=args.seed + 1)
                each = scores[next(iter(limited.group_map)), "return"].flatten(1)
            returns = each.mean(1) if args.algorithm == "maddpg" else each.sum(1)
            seconds = time.process_time() - self.started
            self.records.append({"frames": frames, "seconds": seconds, "return": returns.tolist()})
            print(f"{frames:>9,} frames, {seconds:.0f} s: return {returns.mean():.3f}", flush=True)
            (args.out / "evaluations.json").write_text(json.dumps(self.records))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="*", metavar="key=value", help="options for the simulator")
    parser.add_argument("--algorithm", choices=ALGORITHMS, required=True)
    parser.add_argument("--env", required=True, help="an id from `marl-envs list`")
    parser.add_argument("--max-steps", type=int, required=True, help="steps in an episode at most")
    parser.add_argument("--frames", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--evaluations", type=int, default=10)
    parser.add_argument("--eval-episodes", type=int, default=60)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--resume", action="store_true", help="has no effect")
    args = parser.parse_intermixed_args(argv)
    options = {key: option_value(key, text, None) for key, text in (option.split("=", 1) for option in args.options)}
    ours = ALGORITHMS[args.algorithm]

    config = ExperimentConfig.get_from_yaml()
    config.sampling_device = config.train_device = config.buffer_device = args.device
    config.max_n_frames, config.lr, config.gamma, config.polyak_tau = args.frames, 2e-3, ours.gamma, ours.tau
    config.off_policy_n_envs_per_worker = ours.envs
    config.off_policy_collected_frames_per_batch = ours.envs * ours.steps
    config.off_policy_n_optimizer_steps, config.off_policy_train_batch_size = ours.updates, ours.batch
    config.off_policy_memory_size = ours.keep
    config.exploration_eps_init, config.exploration_eps_end = (0.4, 0.4) if args.algorithm == "maddpg" else (1.0, 0.05)
    config.exploration_anneal_frames = int(0.3 * args.frames)
    config.evaluation, config.render, config.create_json, config.loggers = False, False, False, []
    model = MlpConfig(num_cells=[64, 64], layer_class=torch.nn.Linear, activation_class=torch.nn.ReLU)

    args.out.mkdir(parents=True, exist_ok=True)
    evaluations = Evaluations(args, options, ours.envs)
    with tempfile.TemporaryDirectory() as config.save_folder:
        task = MarlEnvsTask(args.env, args.max_steps, **options)
        experiment = Experiment(task, ours.algorithm.get_from_yaml(), model, args.seed, config, callbacks=[evaluations])
        evaluations.on_train_end()
        experiment.run()


if __name__ == "__main__":
    main()
