"""Train MAPPO from Python, and then load and score the policy. For the algorithm itself, read simple_mappo.py.

    python tutorials/mappo.py

`marl-envs train mappo` trains in the same way, and its `--help` lists the settings.
"""

import marl_envs as me
from marl_envs import baselines

GAME = "pettingzoo:mpe/simple_spread"


def main(frames: int = 300_000, **settings: object) -> float:
    # Each flag of the command is a keyword. The curves, the evaluations and a checkpoint go to a folder under runs/.
    trained = baselines.train("mappo", env=GAME, options={"N": 3}, frames=frames, epochs=4, **settings)

    # The folder is all that another program needs. The policy scales its own inputs, and plays in any env that fits.
    policy = baselines.load(trained.settings.out)
    with me.make(GAME, num_envs=100, backend="torch", N=3) as env:
        score = me.evaluate(env, policy, episodes=100, seed=0)["agents", "return"].mean().item()
    print(f"The policy in {trained.settings.out} earns each agent {score:.1f} an episode.")
    return score


if __name__ == "__main__":
    main()
