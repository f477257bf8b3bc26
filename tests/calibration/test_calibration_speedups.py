"""Calibration's shortcuts and batch sizes do not change what it computes."""

from types import SimpleNamespace

import pytest
import torch

import hubquant
from hubquant.calibration import sequential as rounding
from hubquant.calibration.attention import attend
from hubquant.calibration.experts import Routes
from hubquant.calibration.moments import Moments, draw_tokens
from hubquant.calibration.routing import ExpertInputs, hessian_factors
from support.outputs import weight_files


@pytest.mark.parametrize(("tokens", "key_heads", "scaling"), [(1, 6, None), (64, 1, None), (150, 2, 0.1)])
def test_attention_in_blocks_has_torchs_result_and_gradients(tokens, key_heads, scaling):
    rng = torch.Generator().manual_seed(0)
    shapes = (6, tokens, 16), (key_heads, tokens, 16), (key_heads, tokens, 8)
    inputs = [torch.randn(2, *shape, generator=rng, requires_grad=True) for shape in shapes]
    ours, _ = attend(SimpleNamespace(is_causal=True), *inputs, None, scaling=scaling)
    usual = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scaling, enable_gqa=True)
    slope = torch.randn(ours.shape, generator=rng)
    results = [(each, *torch.autograd.grad(each, inputs, slope)) for each in (ours, usual.transpose(1, 2))]
    torch.testing.assert_close(*results)


def test_a_hessian_summed_in_strips_is_whole():
    rows, moments = torch.randn(1100, 448, generator=torch.Generator().manual_seed(0)), Moments.empty(448, True, "cpu")
    for part in rows.split(1024):
        moments.add(part)
    torch.testing.assert_close(moments.hessian, rows.T @ rows, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "blocks"), [("llama", 2), ("qwen3_5_moe", 1)])
def test_gptq_gives_the_same_without_its_shortcuts(tiny, monkeypatch, kind, blocks):
    source, found, find = tiny(kind), [], rounding.find_sublayers
    monkeypatch.setattr("hubquant.calibration.devices.CPU_TOKENS", 64)
    options = {"method": "gptq", "samples": 3, "seq_len": 32}
    monkeypatch.setattr(rounding, "find_sublayers", lambda *given: found.append(find(*given)) or found[-1])
    short = hubquant.convert(source, output="short", **options).output
    monkeypatch.setattr(rounding, "find_sublayers", lambda *_: {})
    assert weight_files(hubquant.convert(source, output="long", **options).output) == weight_files(short)
    assert {len(each) for each in found} == {blocks}


@pytest.mark.slow
def test_the_matrices_beside_experts_take_a_quarter_of_the_text_however_it_is_batched(tiny, monkeypatch):
    source, observe, tokens = tiny("granitemoe", hidden_size=64), rounding.observe, set()

    def observing(*given, **options):
        found = observe(*given, **options)
        tokens.add(found[0][0].tokens)
        return found

    monkeypatch.setattr(rounding, "observe", observing)
    for batch in (3 * 256, 2048):
        monkeypatch.setattr("hubquant.calibration.devices.CPU_TOKENS", batch)
        hubquant.convert(source, output=f"out-{batch}", method="gptq", samples=34, seq_len=256)
    assert tokens == {34 * 256 // 4}

    # A pass that stops early must not make later ones take other samples' results.
    monkeypatch.setattr(rounding, "observe", lambda *given, **options: observe(*given, **options | {"may_stop": False}))
    hubquant.convert(source, output="whole", method="gptq", samples=34, seq_len=256)
    assert weight_files("whole") == weight_files("out-2048")


def test_a_draw_of_an_experts_tokens_misses_none_that_begins_a_window():
    seq_len, tokens = 512, 16 * 512
    work, shares = SimpleNamespace(tokens=torch.empty(16, seq_len)), torch.ones(tokens, 1)
    routes = Routes.of(torch.zeros(tokens, 1, dtype=torch.long), shares, 1, is_grouped=False)
    inputs = ExpertInputs(tokens, shares, hessian_factors(routes, work), routes.tokens, None, 2048)
    drawn = routes.tokens[draw_tokens(inputs, 32).numbers]
    assert len(drawn) == tokens // 4
    assert set(range(0, tokens, seq_len)) <= set(drawn.tolist())
    assert (drawn % seq_len == 0).float().mean() == pytest.approx(1 / 17, rel=0.1)
