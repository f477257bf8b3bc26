"""What a runtime would compute differently is mended or refused, and --accept-differences leaves a record."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import hubquant
from hubquant.pipeline.preparing import DifferenceError
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.shrinking import TOKENS as SHORT_TEXT
from hubquant.registry import load_plugins
from hubquant_llama import Llama
from hubquant_llama.releases import BUILT_IN
from support import tiny_dense, tiny_hybrids
from support.any_family import derive_in_this_process, write_family
from support.differences import refused_then_accepted
from support.gguf_judges import distance_from, first_file, keys_in
from support.judges import load_in_transformers, mlx_logits, relative_error
from support.outputs import read_json
from support.plugins import install_module
from support.tiny import edit_config

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "long_factor": [4.0] * 32, "short_factor": [1.0] * 32, ORIGINAL: 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 0}
GGUF = {"format": "gguf", "set": ["*=float"]}
GGUF_TOLERANCE = 0.005
LONG_TEXT = SHORT_TEXT * 4


def repeat_words(result):
    (command,) = re.findall(r"^hubquant convert .*", (result.output / "README.md").read_text(), re.MULTILINE)
    return shlex.split(command.replace("path/to/", ""))[1:]


def test_the_refusal_names_the_setting_the_right_formats_and_the_flag(tiny, cli):
    source = tiny("qwen3", **WINDOW)
    outcome = cli("convert", source, "-o", "out")
    outcome.refused("sliding_window", "--accept-differences")
    assert not Path("out").exists()
    advised = re.search(r"Use --format (.*?),", " ".join(outcome.err.split()))[1].split(" or ")
    assert advised == ["gptq", "auto-round", "compressed-tensors"]  # llama.cpp ignores the window too.
    for format in advised:
        assert read_json(hubquant.convert(source, format=format).output / "config.json")["sliding_window"] == 6


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_an_accepted_difference_is_on_record_and_the_output_can_be_checked_and_repeated(tiny, cli, format):
    source = tiny("qwen3", **WINDOW)
    result = refused_then_accepted(source, "sliding_window", format=format)
    assert "beyond 6 tokens" in (result.output / "README.md").read_text()
    assert read_json(result.output / "hubquant.json")["settings"]["accept_differences"] is True
    assert cli("verify", result.output, "--source", source, "--json").json["compared"]
    assert cli("eval", result.output, "--source", source, "--samples", 2, "--seq-len", 32).status == 0
    assert cli("compare", result.output, "--source", source, "--samples", 2, "--seq-len", 32).status == 0
    assert cli(*repeat_words(result), "-o", "again").status == 0
    assert Path("again", first_file(result).name).read_bytes() == first_file(result).read_bytes()


def test_the_command_of_a_copy_from_a_recipe_has_the_flag_too(tiny, cli):
    first = hubquant.convert(source := tiny("qwen3", **WINDOW), accept_differences=True)
    second = refused_then_accepted(source, "sliding_window", recipe=first.output, output="second")
    assert "--accept-differences" in repeat_words(second)


def test_the_cards_command_has_no_adapter_where_it_is_needed(tiny, cli):
    save_file({"lora": torch.zeros(1)}, (source := tiny()) / "adapter_model.safetensors")
    result = hubquant.convert(source, no_adapter=True)
    assert cli(*repeat_words(result), "-o", "again").status == 0
    assert read_json("again/hubquant.json")["settings"]["no_adapter"] is True


def test_flags_that_are_not_needed_leave_no_trace(tiny):
    plain = hubquant.convert(source := tiny(), output="plain")
    flagged = hubquant.convert(source, output="flagged", accept_differences=True, no_adapter=True)
    assert read_json("flagged/hubquant.json")["settings"] == read_json("plain/hubquant.json")["settings"]
    assert repeat_words(flagged) == repeat_words(plain)


def test_a_ladder_makes_the_rungs_that_are_right(tiny):
    ladder = hubquant.plan(tiny("qwen3_moe", rope_scaling=YARN), format="mlx,auto-round")
    assert [plan.format for plan in ladder.plans] == ["auto-round"]
    assert "--accept-differences" in ladder.failures[0].error


def test_a_mirror_skips_a_difference_and_the_key_outdates_no_copy(tiny, hub):
    def statuses(*lines):
        entries = (f'[[model]]\nsource = "org/{name}"\n' + "\n".join(lines) for name in ("plain", "window"))
        Path("mirror.toml").write_text('namespace = "team"\n' + "\n".join(entries))
        return [each.status for each in hubquant.mirror("mirror.toml").results]

    for name, settings in (("plain", {}), ("window", WINDOW)):
        (tiny("qwen3", name=name, **settings) / "LICENSE").write_text("Free.")
        hub.add_repo(f"org/{name}", Path(name))
    assert statuses() == ["converted", "skipped"]
    assert statuses("accept_differences = true") == ["up-to-date", "converted"]


def test_the_built_in_families_are_all_judged():
    own = [each for plugin in load_plugins().plugins for each in plugin.architectures.values()]
    assert {kind for each in own if isinstance(each, Llama) for kind in each.model_types} <= {*BUILT_IN}


def test_another_plugins_family_inherits_only_warnings(tiny, tmp_path, monkeypatch):
    code = (
        "from hubquant.plugin import hookimpl\nfrom hubquant_llama import Llama\n"
        "class Own(Llama):\n    model_types = ('own',)\n    mlx_scales_rope = False\n"
        "@hookimpl\ndef hubquant_architectures():\n    return [Own()]\n"
    )
    install_module(tmp_path / "site", monkeypatch, "own_family", code)
    edit_config(source := tiny(rope_scaling=YARN, sliding_window=6), lambda config: config.update(model_type="own"))
    assert [note.split()[2].rstrip(",") for note in hubquant.plan(source).notes] == ["rope_scaling", "sliding_window"]


def test_a_model_that_neither_mlx_runtime_loads_is_refused(cli):
    settings = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "index_topk_pattern": "FS"}
    tiny_hybrids.write_hybrid(Path("source"), "glm_moe_dsa", **settings)
    cli("plan", "source").refused("dynamic", "indexer", "--accept-differences")


# GGUF.


def written(tiny, kind, settings):
    """A float32 source, and its model in transformers."""
    if kind in tiny_hybrids.CONFIGS:
        return Path("source"), tiny_hybrids.write_hybrid(Path("source"), kind, **settings)
    is_dense = kind in tiny_dense.CONFIGS
    source = tiny_dense.write_dense("source", kind, **settings) if is_dense else tiny(kind, dtype="float32", **settings)
    return source, load_in_transformers(source).float()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("qwen3", WINDOW, "sliding_window"),
        ("mistral3", {"sliding_window": 6}, "sliding_window"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 2}}, "beta_fast"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("llama", {"rope_scaling": LONGROPE}, "short_factor"),
        ("llama", {"rope_parameters": {"full_attention": LINEAR}}, "by layer type"),
        ("olmo3", {"rope_theta": 300.0}, "rope_theta"),
        ("granitemoehybrid", {"time_step_limit": [0.1, 0.2]}, "time_step_limit"),
    ],
)
def test_what_llama_cpp_computes_differently_is_refused(tiny, kind, settings, words):
    source, model = written(tiny, kind, settings)
    assert distance_from(model, source, first_file(refused_then_accepted(source, words, **GGUF))) > GGUF_TOLERANCE


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"sliding_window": 6}), ("olmo3", {"rope_scaling": tiny_dense.YARN | {"truncate": False}})],
)
def test_what_transformers_ignores_too_is_no_difference(tiny, kind, settings):
    source, model = written(tiny, kind, settings)
    result = hubquant.convert(source, **GGUF)
    assert not any("llama.cpp" in note for note in result.plan.notes)
    assert distance_from(model, source, first_file(result)) < GGUF_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stated", "scaling", "context"),
    [
        ("qwen3", 80, YARN, 256),  # As Qwen's cards advise, where 40,960 is stated and the original is 32,768.
        ("qwen2", 64, {"type": "yarn", "factor": 4.0}, 256),
        ("llama", 512, YARN, 512),
        ("llama", 64, LINEAR, 64),  # As in DeepSeek-Coder.
        ("llama", 64, LINEAR | {ORIGINAL: 64}, 256),
        ("llama", 256, LINEAR | {ORIGINAL: 64}, 256),
        ("llama", 64, LLAMA3, 512),
        ("llama", 256, LLAMA3, 256),  # As in Llama 3.2.
        ("llama", 64, LONGROPE | {"short_factor": [4.0] * 32, "factor": 4.0}, 256),
        ("llama", 64, {"rope_type": "dynamic", "factor": 4.0}, 64),  # llama.cpp is right only up to here.
        ("gemma3_text", 256, LINEAR, 256),  # As released.
    ],
)
def test_the_context_length_is_the_one_that_the_scaling_is_for(tiny, kind, stated, scaling, context):
    source, model = written(tiny, kind, {"max_position_embeddings": stated, "rope_scaling": scaling})
    keys = keys_in(file := first_file(hubquant.convert(source, **GGUF)))
    assert keys[f"{keys['general.architecture']}.context_length"] == context
    assert distance_from(model, source, file) < GGUF_TOLERANCE


def test_a_context_that_yarn_allows_gets_no_warning_and_shows_a_window(tiny):
    source = tiny("qwen3", max_position_embeddings=80, rope_scaling=YARN)
    assert hubquant.plan(source, context=256).notes == []
    edit_config(source, lambda config: config.update(WINDOW, sliding_window=128))
    with pytest.raises(DifferenceError, match="beyond 128 tokens"):
        hubquant.plan(source)


# Attention in both directions.

BOTH_WAYS = [{"use_bidirectional_attention": True}, {"is_causal": False}]


def both_ways(source):
    """The source in transformers, with attention in both directions."""
    edit_config(copy := shutil.copytree(source, "both-ways"), lambda config: config.update(is_causal=False))
    return load_in_transformers(Path(copy)).float()


@pytest.mark.slow
@pytest.mark.parametrize("setting", BOTH_WAYS, ids=lambda setting: next(iter(setting)))
@pytest.mark.parametrize("kind", ["qwen3", "qwen2", "llama"])
def test_bidirectional_attention_is_carried_or_refused(tiny, cli, kind, setting):
    source = tiny(kind, dtype="float32", **setting)
    model = both_ways(source)
    cli("plan", source).refused(*setting, "gguf", "--accept-differences")
    assert distance_from(model, source, first_file(hubquant.convert(source, **GGUF))) < GGUF_TOLERANCE
    output = hubquant.convert(source, format="compressed-tensors", preset="8bit").output
    found, expected = (loading.run_in_torch(each, SHORT_TEXT) for each in (load_in_transformers(output), model))
    assert relative_error(found, expected) < 0.05


def test_pooling_by_the_last_token_is_refused_in_gguf_where_attention_goes_both_ways(tiny, cli):
    (pooling := (source := tiny("qwen3", is_causal=False)) / "1_Pooling").mkdir()
    (source / "modules.json").write_text("[]")
    (pooling / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    assert cli("plan", source, "--format", "gguf").status == 0
    (pooling / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    cli("plan", source, "--format", "gguf").refused("lasttoken", "--accept-differences")


@pytest.mark.parametrize("format", ["gptq", "auto-round"])
@pytest.mark.parametrize("drop", [[], ["vision"]])
def test_the_text_model_of_a_multimodal_source_is_told_too(format, drop):
    source = tiny_dense.write_dense("source", "qwen3_vl", outer={"use_bidirectional_attention": True})
    result = hubquant.convert(source, format=format, drop=drop)
    config = read_json(result.output / "config.json")
    assert config.get("text_config", config)["is_causal"] is False
    assert "vLLM" in result.plan.artifacts[0].unfit_runtimes


def test_gemma_keeps_its_own_key_and_other_families_are_refused_in_gguf(tiny, cli):
    gemma = hubquant.convert(tiny("gemma3_text", name="gemma", use_bidirectional_attention=True), format="auto-round")
    assert "is_causal" not in read_json(gemma.output / "config.json")
    cli("plan", tiny("gpt_oss", use_bidirectional_attention=True), "--format", "gguf").refused("bidirectional")


# Derived families.


@pytest.fixture
def derived(monkeypatch, tmp_path):
    monkeypatch.setenv("HUBQUANT_CACHE", str(tmp_path / "cache"))
    derive_in_this_process(monkeypatch)
    return lambda kind, **settings: write_family(tmp_path / "source", kind, **settings)


@pytest.fixture
def without_advice(monkeypatch):
    """Finding the right formats derives the family for each of them, which takes seconds."""
    monkeypatch.setattr("hubquant.pipeline.preparing._is_faithful", lambda *_: False)


def long_text_error(source, result):
    return relative_error(
        mlx_logits(result.output, LONG_TEXT), loading.run_in_torch(load_in_transformers(source), LONG_TEXT)
    )


@pytest.mark.slow
@pytest.mark.parametrize("window", [4, 32])
def test_a_derived_family_that_loses_its_window_is_refused(derived, without_advice, window):
    source = derived("starcoder2", sliding_window=window)
    assert long_text_error(source, refused_then_accepted(source, "sliding_window")) > 0.01


@pytest.mark.slow
def test_the_refusal_of_a_derived_family_names_formats_that_were_checked(derived, cli):
    source = derived("starcoder2", sliding_window=32)
    outcome = cli("plan", source)
    outcome.refused("sliding_window (32)", "Use --format auto-round or compressed-tensors,")


def test_a_derived_family_that_loses_a_late_rope_scaling_is_refused(derived, without_advice):
    source = derived(
        "starcoder2",
        max_position_embeddings=32,
        rope_parameters={"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4},
    )
    assert long_text_error(source, refused_then_accepted(source, "RoPE scaling")) > 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("cohere2", {"sliding_window": 32}), ("olmo2", {"rope_parameters": LLAMA3 | {"rope_theta": 1e4}})],
)
def test_a_derived_family_that_keeps_its_limit_converts(derived, kind, settings):
    source = derived(kind, **settings)
    assert long_text_error(source, hubquant.convert(source)) < 0.001


@pytest.mark.slow
def test_a_derived_bidirectional_model_is_told_or_refused(derived, cli):
    source = derived("olmo2", use_bidirectional_attention=True)
    cli("plan", source).refused("logits differ")
    output = hubquant.convert(source, format="compressed-tensors").output
    found, expected = (loading.run_in_torch(m, SHORT_TEXT) for m in (load_in_transformers(output), both_ways(source)))
    assert relative_error(found, expected) < 0.03


def test_the_yarn_of_devstral_2_only_gets_a_note():
    rope = YARN | {"beta_fast": 4.0, "factor": 64.0, "llama_4_scaling_beta": 0.0, "rope_theta": 1e6}
    source = tiny_dense.write_dense(Path("devstral"), "ministral3", rope_parameters=rope)
    assert any("--yarn-beta-fast" in note for note in hubquant.plan(source, **GGUF).notes)
