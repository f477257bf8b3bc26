"""`plugins check` tells a sound architecture from a faulty one, and says what to change."""

import json
import sys
from dataclasses import replace

import pytest

from hubquant.plugin import Dropped, Linear
from hubquant.testing import assert_check, check
from hubquant_llama import Llama, Qwen3, Qwen3Moe
from hubquant_llama.moe import GraniteMoe, Mixtral
from hubquant_qwen.qwen3_next import Qwen3Next
from support.real_headers import real_checkpoint
from support.tiny import KINDS, OTHER_KINDS, edit_config
from support.tiny_deepseek import write_deepseek

IN_MLX = ("tensors", "presets", "mlx-lm")


def verdicts(source, *only, **settings):
    return {result.name: result for result in check(source, only=only or IN_MLX, **settings)}


def failure(source, name):
    result = verdicts(source, name)[name]
    assert result.status == "failed", result
    return result.detail


def edit_entries(monkeypatch, family, edit):
    """Pass the family's text entries through `edit`, which returns those that take the place of each."""
    text = family.text
    monkeypatch.setattr(family, "text", lambda self, source: [new for e in text(self, source) for new in edit(e)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS + OTHER_KINDS)
def test_built_in_families_pass(tiny, kind):
    results = check(tiny(kind), only=IN_MLX)
    assert [result.status for result in results] == ["passed"] * 3, results


@pytest.mark.slow
def test_a_release_passes_by_its_headers_alone(tmp_path):
    assert_check(real_checkpoint(tmp_path / "real", "Qwen3.5-0.8B"), "mlx-lm", package="hubquant")


@pytest.mark.slow
def test_a_family_that_counts_the_tokenizers_tokens_runs_after_shrinking(tmp_path):
    result = verdicts(write_deepseek(tmp_path / "source", "V4.1-Flash"), "mlx-vlm")["mlx-vlm"]
    assert (result.status, result.detail.startswith("It loads and runs")) == ("not checked", True), result


def test_a_hub_source_is_checked_without_its_weights(tiny, cli, hub):
    hub.add_repo("me/tiny", {file.name: file.read_bytes() for file in tiny().iterdir()})
    report = cli("plugins", "check", "me/tiny", "--only", "mlx-lm", "--only", "vLLM", "--json").json
    assert (report["ok"], report["complete"], report["plugin"]) == (True, False, "llama")
    assert [each["status"] for each in report["checks"]] == ["passed", "not checked"]
    (header,) = [span for _, path, span in hub.log if path.endswith(".safetensors")]
    assert header == f"bytes=0-{(1 << 17) - 1}"


def test_a_missed_tensor_is_named(tiny, cli, monkeypatch):
    monkeypatch.setattr(Qwen3, "attention", Llama.attention)
    outcome = cli("plugins", "check", tiny("qwen3"))
    assert outcome.status == 1
    assert "passed" not in outcome.out
    assert "no entry for model.layers.*.self_attn.k_norm.weight [" in outcome.out
    assert "q_norm.weight" in outcome.out


def test_a_failure_is_one_json_object(tiny, cli, monkeypatch):
    monkeypatch.setattr(Qwen3, "attention", Llama.attention)
    outcome = cli("plugins", "check", tiny("qwen3"), "--json")
    report = json.loads(outcome.out)
    assert outcome.status == 1
    assert not report["ok"]
    assert report["checks"][0]["status"] == "failed"


def test_a_needed_tensor_that_is_dropped_is_named(tiny, monkeypatch):
    edit_entries(monkeypatch, Llama, lambda e: [Dropped(e.name, "?") if "0.input_" in getattr(e, "name", "") else e])
    assert "input_layernorm" in failure(tiny(), "mlx-lm")


@pytest.mark.parametrize(("kind", "family"), [("granitemoe", GraniteMoe), ("mixtral", Mixtral)])
def test_swapped_gate_and_up_are_caught(tiny, monkeypatch, kind, family):
    def swapped(self, config, prefix, layer, sound=family.feed_forward):
        router, gate, up, down = sound(self, config, prefix, layer)
        return router, replace(gate, stored=up.stored), replace(up, stored=gate.stored), down

    monkeypatch.setattr(family, "feed_forward", swapped)
    assert "logits differ from transformers'" in failure(tiny(kind), "mlx-lm")


def test_a_half_that_is_read_twice_is_caught(tiny, monkeypatch):
    def from_the_top(entry):
        return (
            [replace(entry, stored=[replace(s, first_row=0) for s in entry.stored])]
            if isinstance(entry, Linear)
            else []
        )

    edit_entries(monkeypatch, GraniteMoe, lambda entry: from_the_top(entry) or [entry])
    assert "input_linear.weight are read twice" in failure(tiny("granitemoe"), "tensors")


@pytest.mark.parametrize(("kind", "family", "shift"), [("qwen3_next", Qwen3Next, 0.0), ("llama", Llama, 1.0)])
def test_a_missed_or_needless_norm_shift_is_caught(tiny, monkeypatch, kind, family, shift):
    monkeypatch.setattr(family, "norm_shift", shift)
    assert "differ from the first token on" in failure(tiny(kind), "mlx-lm")


def test_a_setting_that_the_runtime_reads_differently_is_named(tiny, monkeypatch):
    monkeypatch.setattr(Llama, "mlx_config", lambda self, source: self.settings(source) | {"rope_theta": 50.0})
    assert "rope_theta is 50.0 there" in failure(tiny(), "mlx-lm")


def test_a_shape_that_is_right_by_chance_is_caught(tiny, monkeypatch):
    source = tiny("qwen3_moe", moe_intermediate_size=256, hidden_size=256)
    sound = Qwen3Moe.mixture
    by_chance = lambda self, c, block: sound(self, {**c, "moe_intermediate_size": c["hidden_size"]}, block)  # noqa: E731
    monkeypatch.setattr(Qwen3Moe, "mixture", by_chance)
    assert verdicts(source, "tensors")["tensors"].status == "passed"
    assert "Express these shapes by the right keys" in failure(source, "mlx-lm")


def test_faults_in_a_plugins_code_are_located(tiny, monkeypatch):
    source = tiny()
    monkeypatch.setattr(Llama, "bits", lambda *_: {})
    assert "`bits`" in failure(source, "presets")
    monkeypatch.setattr(Llama, "mlx_name", lambda self, checkpoint, name: name.replace("mlp", "ffn"))
    assert "`mlx_name`" in failure(source, "mlx-lm")
    monkeypatch.setattr(Llama, "has_bias", lambda self, config, letter: config["biased"])
    assert "KeyError: 'biased'. Mend `<lambda>` (test_plugin_checks.py, line" in failure(source, "tensors")


@pytest.mark.parametrize(("module", "install"), [("mlx_lm", "mlx-lm>="), ("transformers", "transformers>=")])
def test_a_missing_runtime_is_no_pass(tiny, monkeypatch, module, install):
    source = tiny()
    monkeypatch.setitem(sys.modules, module, None)
    result = verdicts(source, "mlx-lm")["mlx-lm"]
    assert result.status == "not checked"
    assert "pip install" in result.detail
    assert install in result.detail
    with pytest.raises(pytest.skip.Exception):
        assert_check(source, "mlx-lm")


def test_a_difference_that_the_plugin_warns_of_can_be_set_aside(tiny):
    source = tiny("mistral")
    edit_config(source, lambda config: config.update(sliding_window=4))
    result = verdicts(source, "mlx-lm")["mlx-lm"]
    assert result.status == "not checked"
    assert "ignores sliding_window" in result.detail
    assert verdicts(source, "mlx-lm", shrink={"sliding_window": None})["mlx-lm"].status == "passed"


def test_a_kernel_that_the_config_names_is_not_fetched(tiny, hub):
    source = tiny()
    edit_config(source, lambda config: config.update(attn_implementation="me/kernel"))
    assert verdicts(source, "mlx-lm")["mlx-lm"].status == "passed"


def test_a_refused_setting_points_to_the_member_that_allows_it(tiny):
    source = tiny()
    edit_config(source, lambda config: config.update(hidden_act="gelu"))
    assert "`mlx_assumes`" in failure(source, "presets")


def test_a_format_that_could_not_be_planned_is_not_reported_as_planned(tiny):
    source = tiny()
    (source / "tokenizer.json").unlink(missing_ok=True)
    planned, _, skipped = verdicts(source, "presets")["presets"].detail.partition(" Skipped ")
    assert ("mlx" in planned, "gguf" in planned) == (True, False)
    assert "in gguf: A GGUF file holds its tokenizer" in skipped


def test_wrong_options_are_refused(tiny, cli):
    source = tiny()
    cli("plugins", "check", source, "--only", "mlx").refused("mlx-lm")
    cli("plugins", "check", source, "--shrink", "head_dim").refused("KEY=VALUE")
    cli("plugins", "check", source, "--shrink", "heads=2").refused("heads", "spelling")
    cli("plugins", "check", source, "--shrink", "absent_config.hidden_size=64").refused("absent_config", "spelling")
    with pytest.raises(AssertionError, match="hubquant-mine does not"):
        assert_check(source, "tensors", package="hubquant-mine")


@pytest.mark.slow
def test_a_wrong_name_in_a_torch_format_is_caught(tiny, monkeypatch):
    crossed = {"gate_proj": "up_proj", "up_proj": "gate_proj"}
    monkeypatch.setattr(Llama, "torch_name", lambda self, _, name: ".".join(crossed.get(w, w) for w in name.split(".")))
    assert "logits differ from transformers'" in failure(tiny(), "transformers")
