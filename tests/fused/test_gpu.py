"""On a GPU the compiled collector gives the plain one's batches, and waits a few times a batch.

Where there is Triton these compile, and replay a CUDA graph. Elsewhere the recorded graph runs as it is.
"""

import gc
import io
from functools import partial

import pytest
import torch

import marl_envs as me
from benchmarks.vmas_precheck import without_precheck
from marl_envs.tracing import cuda
from tests.fused.parts import ACTION, OBSERVATION, Actor, Twins, Walkers, assert_same, collector
from tests.test_gpu import counted_waits

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("compiler")]


def walkers(**options):
    env = Walkers((19,), device="cuda", **options)
    return me.TransformedEnv(env, me.ObservationNorm(), me.StepCounter(7), me.RewardSum())


def test_a_torch_env_with_memory_masks_and_new_weights():
    twins = Twins(partial(walkers, masked=True), lambda: Actor(cell="GRU").cuda(), steps=40)
    first = twins.compare(1, tolerance=1e-2)
    kept = first.clone()
    twins.change(lambda each: each.policy.head.weight.data.neg_())
    twins.compare(1, tolerance=1e-2)
    twins.assert_fused()
    assert_same(first, kept, tolerance=0)
    batches = []
    for _ in range(4):  # An audit, which waits often, falls in some of the first batches.
        with counted_waits() as waits:
            next(twins.fused)
        batches.append([(wait.filename, wait.lineno) for wait in waits])
    assert len(min(batches, key=len)) <= 4, batches


def test_whole_episodes():
    fused, plain = (me.Collector(walkers(), Actor().cuda(), episodes_per_batch=30, compile=c) for c in (True, False))
    for _ in range(2):
        assert_same(next(fused), next(plain), tolerance=1e-2)
    assert fused.compiled and fused._fused.steps > 7, fused.compile_reason


def test_draws_are_fresh_and_resume_exactly():
    def make(seed):
        return collector(walkers(noise=0.1, scatter=0.2), Actor("categorical").cuda(), seed=seed)

    run, resumed, file = make(0), make(5), io.BytesIO()
    actions = next(run)[ACTION]
    assert len(actions.unique(dim=1)[0]) == 12
    torch.save(run.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(next(resumed), next(run), tolerance=0)
    assert resumed.compiled and run.compiled, run.compile_reason


def test_dropout_draws_what_the_plain_collector_draws():
    def make():
        actor = Actor("categorical")
        actor.body.extend([torch.nn.LayerNorm(8), torch.nn.Dropout(0.25)])
        return actor.cuda()

    twins = Twins(walkers, make)
    twins.compare(tolerance=1e-3)
    twins.assert_fused()


def test_products_in_tensor_float_32_are_not_taken_for_a_fault():
    """torch recommends this precision, in which the order of the operations moves the results far more."""
    torch.set_float32_matmul_precision("high")
    try:
        env = me.make("vmas:navigation", num_envs=512, max_steps=6, seed=0, device="cuda")
        fused = collector(env, Actor("tanh", 18, 2).cuda(), steps=10)
        for _ in range(6):
            next(fused)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert fused.compiled, fused.compile_reason


def test_a_long_running_sum_of_terms_that_broadcast():
    def policy(td):
        sums = (td[OBSERVATION][..., :1] + torch.linspace(0, 1, 200, device="cuda")).cumsum(-1)
        return td.set(ACTION, sums.mean(-1, keepdim=True).mul(0.01).sin())

    twins = Twins(partial(Walkers, (19,), continuous=True, device="cuda"), lambda: policy)
    twins.compare(tolerance=1e-3)
    twins.assert_fused()


def test_an_operator_that_waits_runs_without_a_cuda_graph():
    def policy(td):
        matrix = 3 * torch.eye(2, device="cuda") + td[OBSERVATION][..., None].tanh()
        return td.set(ACTION, torch.linalg.pinv(matrix).mean((-1, -2))[..., None].sin())

    twins = Twins(partial(Walkers, continuous=True, noise=0.1, device="cuda"), lambda: policy)
    twins.compare(tolerance=1e-3)
    twins.assert_fused()


def capture(work):
    if not torch.backends.cuda.is_built():
        pytest.skip("needs CUDA graphs")
    return cuda.captured(work, torch.device("cuda"))


def test_work_that_waits_leaves_the_stream_and_the_generator_as_they_were():
    count, stream = torch.zeros((), device="cuda"), torch.cuda.current_stream()
    again = capture(lambda: count.add_(1).item())
    count.zero_()
    again()
    assert count == 1
    assert (torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()) == (stream, 0)
    assert torch.rand(9, device="cuda").unique().numel() == 9


def test_no_garbage_is_collected_during_a_capture():
    count, calls = torch.zeros((), device="cuda"), []

    def work():
        count.add_(1)
        calls.append((torch.cuda.is_current_stream_capturing(), gc.isenabled()))

    capture(work)()
    assert calls == [(False, True), (False, True), (True, False)]
    assert count == 3 and gc.isenabled()


def test_a_bad_action_that_indexes_a_tensor_gets_the_usual_error():
    class Indexing(Walkers):
        def _step(self, tensordict):
            return super()._step(tensordict) | {("agents", "reward"): self.home[tensordict[ACTION]]}

    def policy(td):
        td[ACTION] = torch.where(td[OBSERVATION][..., 1] == 6 / 8, 1_000_000, 1)

    fused = collector(Indexing(device="cuda"), policy)
    with pytest.raises(ValueError, match="out of range"):
        next(fused)
    assert (fused._time, fused.compile_reason) == (6, None)
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_vmas():
    def make():
        return me.make("vmas:navigation", num_envs=64, n_agents=2, max_steps=6, seed=0, device="cuda")

    fused, plain = (
        collector(make(), Actor("tanh", 18, 2).cuda(), steps=10, compile=compile) for compile in (True, False)
    )
    with without_precheck(plain.env.unwrapped):
        expected = next(plain)
    assert_same(next(fused), expected, tolerance=1e-2)
    counts = []
    for _ in range(6):
        with counted_waits() as waits:
            next(fused)
        counts.append(len(waits))
    assert fused.compiled, fused.compile_reason
    assert fused._fused.steps >= 66
    assert min(counts) <= 8, counts
