"""What we know of particular bundled scenarios, and no trial can find out."""

from pathlib import Path
from typing import Any

from marl_envs_adapters.vmas.private import Sim


def _bundled_name(scenario: Any) -> str | None:
    """Return the name of the bundled scenario that this one is or extends."""
    import vmas

    home = Path(vmas.__file__).parent / "scenarios"
    hooks = (vars(cls).get("make_world") for cls in type(scenario).__mro__)
    files = (Path(hook.__code__.co_filename) for hook in hooks if hasattr(hook, "__code__"))  # type: ignore[union-attr]
    return next((file.stem for file in files if file.is_relative_to(home)), None)


def forget_carry_over(sim: Sim) -> None:
    """Clear what a scenario carries from one episode into the next, so that a seed repeats."""
    scenario, name = sim.scenario, _bundled_name(sim.scenario)
    if name == "wind_flocking":  # each step rescales this, and no reset restores it
        scenario.big_agent.gravity = scenario.wind
    elif name == "road_traffic":  # the first reward compares its action with the one before
        scenario.observations.past_action_vel.reset()
        scenario.observations.past_action_steering.reset()


def known_leak(sim: Sim) -> str | None:
    """Name a way in which one env's reset reaches the others without changing any state."""
    if _bundled_name(sim.scenario) == "football":
        teams = (sim.scenario.red_controller, sim.scenario.blue_controller)
        if any(team is not None and not team.disabled for team in teams):
            return "the random numbers of the scripted players, which depend on who has the ball in other envs"
    return None
