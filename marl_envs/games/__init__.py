"""The field's benchmarks in batched torch. `marl_envs.make` builds them, and each is an example of an `EnvBase`."""
