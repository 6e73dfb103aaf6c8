"""`python -m marl_envs.cli`."""

from marl_envs.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
