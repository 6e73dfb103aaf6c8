"""What `PettingZooEnv` and `GymEnv` share: playing a Python game, one agent's values at a time, into NumPy rows."""
