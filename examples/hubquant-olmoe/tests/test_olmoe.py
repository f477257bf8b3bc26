import pytest
from transformers import OlmoeConfig, OlmoeForCausalLM

from hubquant.testing import assert_check


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_experts": 8}
    config = OlmoeConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=2)
    folder = tmp_path_factory.mktemp("tiny-olmoe")
    OlmoeForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("check", ["tensors", "presets", "conversion", "mlx-lm"])
def test_the_architecture_passes(source, check):
    assert_check(source, check, package="hubquant-olmoe")
