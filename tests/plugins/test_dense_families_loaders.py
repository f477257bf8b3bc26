"""The families of test_dense_families.py in the loaders of the other formats, held against their source."""

import functools

import pytest
import torch

import hubquant
from hubquant.plugin_tools import loading
from support.compressed_judges import loaded_logits
from support.judges import load_in_transformers
from support.tiny_dense import CONFIGS, write_dense
from support.torch_judges import TOKENS, distance

pytestmark = pytest.mark.slow

WHOLE = [kind for kind in CONFIGS if kind != "mistral3-ministral"]
TEXT_ONLY = ("qwen3_vl", "qwen3_vl_moe", "mistral3-ministral", "gemma4-small")
REFUSED = (("gemma4-moe", "gptq"), ("gemma4-moe", "compressed-tensors"), ("qwen3_vl_moe", "compressed-tensors"))
CASES = [
    pytest.param(kind, format, drop, id=" ".join([kind, format, *drop]))
    for kinds, drop in ((WHOLE, []), (TEXT_ONLY, ["vision"]))
    for kind in kinds
    for format in ("gptq", "auto-round", "compressed-tensors")
    if (kind, format) not in REFUSED and not (drop and format == "gptq")
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Returns a kind's folder and its logits."""

    @functools.cache
    def write(kind):
        source = write_dense(tmp_path_factory.mktemp("release") / kind, kind)
        return source, torch.from_numpy(loading.run_in_torch(load_in_transformers(source), TOKENS[0]))

    return write


@pytest.mark.parametrize(("kind", "format", "drop"), CASES)
def test_each_claimed_loader_computes_what_the_source_does(loaders, release, kind, format, drop):
    source, expected = release(kind)
    # transformers loads GPTQ only in one width, and compressed-tensors only with one width for all experts.
    widths = {"gptq": [], "auto-round": ["*.1.*=8"], "compressed-tensors": ["*.1.self_attn.*=8"]}[format]
    result = hubquant.convert(source, format=format, drop=drop, set=widths)
    artifact = result.plan.artifacts[0]
    runtimes = {*artifact.runtimes} - {"vLLM"}
    assert runtimes
    if format == "compressed-tensors":
        assert distance(loaded_logits(result.output), expected) < 1e-4
        return
    for runtime in runtimes:
        loaded = loaders[format].run(runtime, result.output)
        assert loaded["missing"] == [], runtime
        assert loaded["unexpected"] == [], runtime
        assert distance(loaded["logits"], expected) < 0.05, runtime  # GPTQ's default kernel computes in bfloat16.


@pytest.mark.parametrize(("kind", "format"), REFUSED)
def test_a_format_whose_loaders_lose_the_experts_is_refused(release, cli, kind, format):
    cli("plan", release(kind)[0], "--format", format).refused(format, "auto-round")


def test_the_largest_gemma_2_is_refused_for_gptq(cli):
    source = write_dense("source", "gemma2", num_hidden_layers=46)
    cli("plan", source, "--format", "gptq").refused("GPTQModel", "42 layers")
