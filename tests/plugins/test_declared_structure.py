"""The output's config declares what the output holds: its layer types, end tokens, MTP layers and tied head."""

import pytest
import transformers

import hubquant
from support.config_variants import (
    FULL,
    LINEAR,
    SLIDING,
    assert_matches,
    change_text_config,
    in_float,
    reference,
    variant_maker,
)
from support.outputs import read_json
from support.tiny import edit_config, rewrite
from support.tiny_deepseek import write_deepseek


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    return variant_maker(tmp_path_factory)


def keep_layers(source, kept):
    """Remove layers as pruning scripts do, which renumber the rest and change only `num_hidden_layers`."""

    def prune(tensors):
        for name, tensor in [(name, tensors.pop(name)) for name in list(tensors)]:
            before, found, after = name.partition("model.layers.")
            number, _, rest = after.partition(".")
            if not found:
                tensors[name] = tensor
            elif int(number) in kept:
                tensors[f"{before}{found}{kept.index(int(number))}.{rest}"] = tensor

    rewrite(source, prune)
    change_text_config(source, {"num_hidden_layers": len(kept)})


PRUNED = {
    "qwen3": ([FULL] * 4, [0, 3]),
    "llama": ([FULL] * 4, [0, 1, 3]),
    "gpt_oss": ([SLIDING, FULL] * 2, [0, 1, 2]),
    "gemma3": ([SLIDING, FULL] * 3, [0, 1, 2]),
    "qwen3_5": ([LINEAR, LINEAR, FULL] * 2, [0, 2, 3, 5]),
    "qwen3_next": ([LINEAR, LINEAR, FULL] * 2, [0, 2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PRUNED)
def test_layer_types_of_the_old_length_are_fitted_in_every_format(tiny, kind):
    listed, kept = PRUNED[kind]
    source = tiny(kind, dtype="float32", num_hidden_layers=len(listed), layer_types=listed)
    keep_layers(source, kept)
    results = [in_float(source)]
    if kind != "gpt_oss":
        results += [hubquant.convert(source, format=format) for format in ("gptq", "auto-round")]
    right = [listed[layer] for layer in kept]
    for result in results:
        assert transformers.AutoConfig.from_pretrained(result.output).get_text_config().layer_types == right
        # For the others nothing is guessed: the layers are all alike, or their tensors show their types.
        assert any("at the end" in note for note in result.plan.notes) == (kind in ("gpt_oss", "gemma3"))
    change_text_config(source, {"layer_types": right})
    assert_matches(results[0], reference(source))


def test_lists_that_are_too_short_are_continued(tiny):
    source = tiny("gpt_oss", dtype="float32", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
    expected = reference(source)
    change_text_config(source, {"layer_types": [SLIDING, FULL, SLIDING], "mlp_layer_types": ["sparse"]})
    result = in_float(source)
    assert_matches(result, expected)
    assert read_json(result.output / "config.json")["mlp_layer_types"] == ["sparse"] * 4


def test_a_hybrid_that_has_lost_its_full_attention_is_refused_for_mlx_alone(tiny, cli):
    source = tiny("qwen3_5_text")
    keep_layers(source, [0, 1, 2])
    cli("plan", source).refused("full attention", "auto-round")
    assert cli("plan", source, "--format", "auto-round").status == 0


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe_text", "gemma3", "llama"])
def test_mlx_lm_stops_at_the_text_models_tokens_without_a_generation_config(variant, kind):
    from mlx_lm import load

    source = variant(kind, {"eos_token_id": [7, 9]})
    (source / "generation_config.json").unlink()
    if kind == "gemma3":
        edit_config(source, lambda config: config.pop("eos_token_id"))
    _, tokenizer = load(str(hubquant.convert(source).output))
    assert tokenizer.eos_token_ids == {7, 9, tokenizer.eos_token_id}


@pytest.mark.parametrize("format", ["mlx", "auto-round"])
def test_stop_tokens_on_top_win_as_in_transformers(variant, format):
    source = variant("qwen3_5", {"eos_token_id": 5})
    (source / "generation_config.json").unlink()
    edit_config(source, lambda config: config.update(eos_token_id=[7, 9]))
    output = hubquant.convert(source, format=format, drop=["vision"]).output
    assert read_json(output / "config.json")["eos_token_id"] == [7, 9]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["gptq", "auto-round"])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_mtp_layers_are_declared_only_if_they_are_there(tiny, kind, format):
    def declared(name, **choices):
        config = read_json(hubquant.convert(source, format=format, output=name, **choices).output / "config.json")
        return config.get("text_config", config)["mtp_num_hidden_layers"]

    source = tiny(kind)
    assert declared("kept") == 1
    assert declared("dropped", drop=["mtp"]) == 0
    assert declared("text-only", drop=["mtp", "vision"]) == 0
    rewrite(source, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")])
    assert declared("absent") == 0


@pytest.mark.parametrize(
    ("release", "key", "drop"), [("V4-Flash", "num_nextn_predict_layers", ["mtp"]), ("V3", "num_mtp_layers", ["mtp"])]
)
def test_deepseek_declares_no_mtp_layers_that_were_left_out(tmp_path, release, key, drop):
    source = write_deepseek(tmp_path / "source", release, **{key: 1})
    output = hubquant.convert(source, format="auto-round", drop=drop).output
    assert read_json(output / "config.json")[key] == 0


@pytest.mark.parametrize("format", ["gptq", "auto-round"])
@pytest.mark.parametrize("head", ["lm_head", "embed_out"])
def test_a_head_that_the_plugin_keeps_is_not_called_tied(tiny, monkeypatch, format, head):
    from hubquant.plugin import Kept, Role
    from hubquant_llama import Llama

    def text(self, checkpoint, usual=Llama.text):
        for entry in usual(self, checkpoint):
            yield Kept(f"{head}.weight", entry.shape) if getattr(entry, "role", None) is Role.HEAD else entry

    monkeypatch.setattr(Llama, "text", text)
    source = tiny(tied=False)
    rewrite(source, lambda tensors: tensors.update({f"{head}.weight": tensors.pop("lm_head.weight")}))
    assert read_json(hubquant.convert(source, format=format).output / "config.json")["tie_word_embeddings"] is False
    tied = hubquant.convert(tiny(name="tied", tied=True), format=format).output
    assert read_json(tied / "config.json")["tie_word_embeddings"] is True
