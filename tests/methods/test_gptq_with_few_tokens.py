"""What GPTQ does for a short text and for experts, and that threads do not change its codes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hubquant
from hubquant.calibration.grids import Grids
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import Moments, SharedMoments
from hubquant.calibration.rounder import Rounder
from hubquant.methods import gptq_solver
from hubquant.methods.gptq import Gptq
from hubquant.methods.gptq_solver import factorize, sweep
from hubquant.quants.integers import Affine
from hubquant.quants.scheme import Scheme

CPU = torch.device("cpu")
CODEC = Affine(Scheme(2, 64), "BF16")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rounded(weights, moments):
    return sweep(weights, factorize(moments, 64, MethodSettings()), Grids([CODEC] * len(weights), CPU)).values()


def test_only_an_experts_weights_keep_their_size():
    weights = normal(1, 256, 256)
    dense, expert = (
        (rounded(weights, [Moments(torch.eye(256), 10**6, experts_per_token=count)]) * weights).mean()
        for count in (1, 8)
    )
    assert dense < 0.91
    assert expert == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("method", ["gptq", "best"])
def test_only_experts_are_rounded_as_one_of_several(tiny, monkeypatch, method):
    source, counts = tiny("qwen3_moe", num_hidden_layers=1, num_experts=4, num_experts_per_tok=2), set()
    prepare = Rounder.prepare

    def recording(rounder, matrices, moments):
        counts.update(("switch_mlp" in matrices.weight.name, each.experts_per_token) for each in moments)
        return prepare(rounder, matrices, moments)

    monkeypatch.setattr(Rounder, "prepare", recording)
    hubquant.convert(source, output="out", method=method, samples=4, seq_len=64, threads=1)
    assert counts == {(False, 1), (True, 2)}


def test_channels_that_a_few_tokens_left_quiet_still_count(monkeypatch):
    def sparse(tokens, seed):
        return normal(tokens, 256, seed=seed) ** 3 * normal(tokens, 256, seed=seed + 1)

    weights, seen, unseen = normal(1, 256, 256), sparse(64, 1), sparse(4096, 3)

    def loss():
        return (unseen @ (rounded(weights, [Moments(seen.T @ seen, 64)]) - weights)[0].T).square().sum()

    ours = loss()
    monkeypatch.setattr(gptq_solver, "_EVEN_SHRINKAGE", 0)
    assert ours < 0.9 * loss()


def test_threads_change_no_code_and_keep_torchs_setting():
    weights, before, results = normal(3, 1100, 512), torch.get_num_threads(), []
    moments = [Moments(inputs.T @ inputs, 600) for inputs in normal(3, 600, 512, seed=1)]
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(rounded(weights, moments))
            with ThreadPoolExecutor(1) as new_thread:
                assert new_thread.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_experts_with_few_tokens_share_one_factor_in_a_layer_and_get_no_note(tiny, monkeypatch):
    source, given, prepared = tiny("qwen3_moe", num_hidden_layers=1, num_experts=16), [], []
    round, prepare_stack = Rounder.round, Gptq.prepare_stack
    monkeypatch.setattr(Rounder, "round", lambda *args: given.extend(args[2]) or round(*args))
    monkeypatch.setattr(Gptq, "prepare_stack", lambda *args: prepared.extend(args[1]) or prepare_stack(*args))
    result = hubquant.convert(source, output="out", method="gptq", samples=1, seq_len=16, threads=1)

    shared = [moments for moments in given if isinstance(moments, SharedMoments)]
    of_inputs, of_down = (moments for moments in prepared if isinstance(moments, SharedMoments))
    assert sum(moments is of_inputs for moments in shared) == 16
    assert 0 < sum(moments is of_down for moments in shared) < 16  # Only the experts without a token.
    assert of_inputs.hessian.tril(-1).any()
    assert len(of_down.importance.unique()) == 1
    assert of_inputs.experts_per_token > 1
    assert not [note for note in result.plan.notes if "plainly" in note or "Hessian" in note]
