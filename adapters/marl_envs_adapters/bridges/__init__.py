"""Bridges that present a marl_envs env to other libraries. A library is imported when its bridge is first called."""
