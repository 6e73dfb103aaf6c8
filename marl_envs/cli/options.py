"""Copies of the released MAPPO tutorial import `option_value` from here."""

from marl_envs.option_texts import option_value as option_value
