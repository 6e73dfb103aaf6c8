import resource
import subprocess
import sys

import imageio.v2
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import marl_envs as me
from tests.scripted import Arena, assert_same


class Film(Arena):
    """Draws 20 times its clock in the red channel, and 20 times its index in the green one."""

    size = (5, 7)

    def _render(self, index):
        return np.full((*self.size, 3), (20 * int(self.clock.flatten()[index]), 20 * index, 0), np.uint8)


def read_gif(path):
    with Image.open(path) as gif:
        return np.stack([np.array(picture.convert("RGB")) for picture in ImageSequence.Iterator(gif)]) // 20


def test_an_episode_runs_from_its_first_state_to_its_final_one(tmp_path):
    path = tmp_path / "new" / "folder" / "clip.gif"
    assert me.record(Film(limit=3), None, path, fps=10) == 4
    assert read_gif(path)[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    with Image.open(path) as gif:
        assert (gif.size, gif.info["duration"], gif.info["loop"]) == ((7, 5), 100, 0)
    assert list(path.parent.iterdir()) == [path]


def test_without_a_path_the_pictures_are_returned_even_from_one_reused_canvas():
    class Canvas(Film):
        canvas = np.zeros((5, 7, 3), np.uint8)

        def _render(self, index):
            self.canvas[:] = super()._render(index)
            return self.canvas

    pictures = me.record(Canvas(limit=3), None)
    assert (pictures.shape, pictures.dtype) == ((4, 5, 7, 3), np.uint8)
    assert pictures[:, 0, 0, 0].tolist() == [0, 20, 40, 60]


@pytest.mark.parametrize("index", [2, -2, (1, 0)])
def test_the_chosen_env_decides_when_the_clip_ends(tmp_path, index):
    env = Film([2, 2], limit=[[1, 9], [2, 9]])
    me.record(env, None, tmp_path / "clip.gif", index=index, episodes=2)
    assert read_gif(tmp_path / "clip.gif")[:, 0, 0, :2].tolist() == [[clock, 2] for clock in (0, 1, 2, 0, 1, 2)]


def test_tiles_play_on_until_each_has_finished(tmp_path):
    me.record(Film([2], limit=[2, 3]), None, tmp_path / "clip.gif")
    pictures = read_gif(tmp_path / "clip.gif")
    assert pictures.shape[1:] == (5, 14, 3)
    assert pictures[:, 0, [0, 7], 0].tolist() == [[0, 0], [1, 1], [2, 2], [0, 2], [1, 3]]


def test_envs_beyond_the_tiles_do_not_lengthen_the_clip(tmp_path):
    assert me.record(Arena([17], limit=[2] * 16 + [9]), None, tmp_path / "clip.gif") == 3


def test_max_steps_and_max_size_bound_the_clip(tmp_path):
    env = Film(limit=99)
    env.size = (40, 80)
    assert me.record(env, None, tmp_path / "clip.gif", max_steps=2, max_size=20) == 3
    assert read_gif(tmp_path / "clip.gif").shape == (3, 10, 20, 3)


def test_an_mp4_of_odd_size_holds_every_picture(tmp_path):
    env = Film(limit=4)
    env.size = (33, 47)
    assert me.record(env, None, tmp_path / "clip.MP4", fps=5) == 5
    with imageio.v2.get_reader(tmp_path / "clip.MP4", format="FFMPEG") as clip:
        assert (clip.get_meta_data()["fps"], clip.get_meta_data()["size"]) == (5, (48, 34))
        assert [round(picture[..., 0].mean() / 20) for picture in clip] == [0, 1, 2, 3, 4]


def test_the_policy_plays_with_its_memory_and_without_gradients(tmp_path):
    seen = []

    def policy(td):
        hidden = td.get("hidden", torch.zeros(1))
        seen.append((hidden.item(), torch.is_grad_enabled()))
        return td.update({("agents", "action"): torch.zeros(2, dtype=torch.long), ("next", "hidden"): hidden + 1})

    me.record(Film(limit=3), policy, tmp_path / "clip.gif", episodes=2)
    assert seen == [(count, False) for count in (0, 1, 2, 0, 1, 2)]


def test_training_goes_on_as_if_nothing_had_been_recorded(tmp_path):
    def second_batch(interlude):
        env = me.TransformedEnv(Film([2], noise=1.0), me.ObservationNorm(), me.FrameStack(2))
        env.set_seed(0)
        collector = me.Collector(env, frames_per_batch=6)
        next(collector)
        interlude(env)
        return next(collector)

    assert_same(second_batch(lambda env: me.record(env, None, tmp_path / "clip.gif")), second_batch(lambda env: None))


@pytest.mark.parametrize("name", ["clip.gif", "clip.mp4"])
def test_a_failure_keeps_the_old_file(tmp_path, name):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(ZeroDivisionError):
        me.record(Film(), lambda td: 1 / 0, tmp_path / name)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, b"old")]


@pytest.mark.parametrize(
    ("name", "options", "error", "text"),
    [
        ("clip.avi", {}, ValueError, r"\.gif or \.mp4"),
        ("clip.gif", {"episodes": 0}, ValueError, "episodes"),
        ("clip.gif", {"max_steps": 1.5}, ValueError, "max_steps"),
        ("clip.gif", {"fps": 0}, ValueError, "fps"),
        ("clip.gif", {"index": 2}, IndexError, "no env 2"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, name, options, error, text):
    with pytest.raises(error, match=text):
        me.record(Film([2]), None, tmp_path / "folder" / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_package_names_the_extra_before_any_step(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    env = Film()
    with pytest.raises(ModuleNotFoundError, match=r"imageio_ffmpeg.*\[video\]"):
        me.record(env, None, tmp_path / "clip.mp4")
    assert env.steps == 0


def test_a_seed_repeats_the_clip_of_a_real_game(tmp_path):
    with me.make("pettingzoo:mpe/simple_spread", num_envs=2, max_cycles=2) as env:
        for name, seed in (("a", 0), ("b", 0), ("c", 1)):
            me.record(env, None, tmp_path / f"{name}.gif", seed=seed, max_size=64)
    first, again, other = ((tmp_path / f"{name}.gif").read_bytes() for name in "abc")
    assert first == again != other
    assert read_gif(tmp_path / "a.gif").shape[1:] == (32, 64, 3)


def test_a_seed_fixes_a_sampling_policys_clip_and_training_is_not_disturbed(tmp_path):
    env = me.make("pettingzoo:mpe/simple", max_cycles=4, render_mode="rgb_array")
    drawn = []

    def policy(td):
        drawn.append(torch.rand(()).item())
        return td.set(("agents", "action"), torch.randint(5, (1,)))

    for _ in range(2):
        torch.rand(1)
        before = torch.get_rng_state()
        me.record(env, policy, tmp_path / "clip.gif", seed=0, max_size=32)
        assert torch.get_rng_state().equal(before)
    assert drawn[:4] == drawn[4:]


class Noise(Arena):
    def _render(self, index):
        return np.random.default_rng(int(self.clock)).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip.gif", "clip.mp4"])
@pytest.mark.parametrize("missing", [1, 10_000])
@pytest.mark.parametrize("signal_kills", [True, False])
def test_a_full_disk_is_an_error_and_keeps_the_old_clip(tmp_path, monkeypatch, name, missing, signal_kills):
    """Unless SIGXFSZ kills ffmpeg, its writes past the limit fail, as they do on a full disk."""
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: start(*a, **k, restore_signals=signal_kills))
    me.record(Noise(limit=12), None, tmp_path / name)
    old, before = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) - missing, before[1]))
    try:
        with pytest.raises(OSError, match="too large|disk full"):
            me.record(Noise(limit=12), None, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, old)]


@pytest.mark.cuda
def test_a_gpu_policy_plays_a_cpu_env(tmp_path):
    layer = torch.nn.Linear(1, 1, device="cuda")

    def policy(td):
        return td.set(("agents", "action"), layer(td["agents", "observation"][..., :1].float()).argmax(-1))

    assert me.record(Film(limit=3), policy, tmp_path / "clip.gif", policy_device="cuda") == 4
