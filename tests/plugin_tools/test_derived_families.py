"""Families that no plugin describes. `benchmarks/families.py` tries all of them, and these tests a sample."""

import errno
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlx_lm
import pytest
import torch
from mlx_lm.models import cohere2
from mlx_lm.models.cache import RotatingKVCache

import hubquant
from hubquant.checkpoints.source import open_source
from hubquant.errors import NoRoomError
from hubquant.pipeline import preparing
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.comparing import logit_distance
from hubquant.plugin_tools.deriving import describing, lookup, shrunken_check, tracing, worker
from hubquant.plugin_tools.deriving.images import image_prompt
from hubquant.plugin_tools.shrinking import TOKENS
from support.any_family import derive_here, derive_in_this_process, try_family, write_family
from support.tiny import edit_config, read_tensors, rewrite


@pytest.fixture(autouse=True)
def derivations(monkeypatch, tmp_path):
    """The model types that were derived, and not found in the cache."""
    asked = []
    monkeypatch.setenv("HUBQUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(lookup, "_derive_in_subprocess", lambda request: asked.append(request) or derive_here(request))
    return asked


# In turn: LayerNorms, a state space, experts one by one and cut from one tensor, odd scalars, a family of mlx-vlm.
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "starcoder2", "mamba", "olmoe", "dbrx", "apertus", "flint"])
def test_a_derived_family_computes_what_its_source_does(tmp_path, model_type):
    outcome = try_family(tmp_path, model_type)
    assert (outcome.described_by, outcome.result) == ("derived", "converted"), outcome.detail


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("jamba", "logits differ from those of transformers by"), ("falcon_h1", "Multiply"), ("bitnet", "weight_scale")],
)
def test_what_would_be_wrong_is_refused_with_its_reason(tmp_path, cli, derivations, monkeypatch, model_type, words):
    monkeypatch.setattr(worker, "_is_derivable", lambda request: True)  # That would start a loader.
    source = write_family(tmp_path / "source", model_type)
    for _ in range(2):
        (outcome := cli("convert", source, "-o", "out")).refused(model_type, words, "auto-round", "plugins new")
    assert sentences(outcome) == 2
    assert len(derivations) == 1
    assert not Path("out").exists()


def test_a_refusal_advises_only_a_format_that_passes_its_check(tmp_path, cli, monkeypatch):
    def load(folder, runtime, tokens):
        if "auto-round" in (folder / "config.json").read_text():
            raise RuntimeError("It fails.")
        return run_here(folder, runtime, tokens)

    monkeypatch.setattr(loading, "run_in_subprocess", load)
    cli("plan", write_family(tmp_path / "source", "bitnet")).refused("Use --format compressed-tensors, or write")


# In turn: a projector with an unusual name, a head with fewer rows than the embedding, projections outside the layers.
@pytest.mark.parametrize(
    ("model_type", "settings"), [("idefics2", {}), ("mllama", {}), ("opt", {"word_embed_proj_dim": 64})]
)
def test_auto_round_packs_only_the_text_models_layers(tmp_path, monkeypatch, model_type, settings):
    monkeypatch.setattr(
        worker, "check_description", lambda description, config: description
    )  # That would start a loader.
    result = hubquant.convert(write_family(tmp_path / "source", model_type, **settings), format="auto-round")
    packed = [name for name in read_tensors(result.output) if name.endswith(".qweight") and "lm_head" not in name]
    assert packed
    assert all(re.search(r"(text_model|language_model|decoder)\.layers\.", name) for name in packed)


@pytest.mark.parametrize("model_type", ["llava", "qwen2_vl"])
def test_compressed_tensors_keeps_a_derived_tower_in_floats(tmp_path, cli, monkeypatch, model_type):
    monkeypatch.setattr(loading, "run_in_subprocess", run_here)
    result = hubquant.convert(source := write_family(tmp_path / "source", model_type), format="compressed-tensors")
    assert result.plan.artifacts[0].vision
    model = loading.load_in_transformers(result.output)[0]
    expected = image_prompt(loading.load_in_transformers(source)[0]).logits
    assert logit_distance(image_prompt(model).logits, expected) < 1e-3
    cli("plan", source, "--format", "compressed-tensors", "--drop", "vision").refused("only with its vision tower")


def run_here(folder, runtime, tokens):
    return loading.run_in_torch(loading.load_in_transformers(folder)[0], tokens)


def sentences(outcome):
    return len(re.findall(r"\.(\s|$)", outcome.err.partition("error: ")[2]))


def test_a_fault_in_the_derivation_fails_the_check(tmp_path, cli, monkeypatch):
    def swapped(sanitize, shapes):
        traced = tracing.trace(sanitize, shapes)
        gate, up = (f"model.layers.1.mlp.switch_mlp.{name}_proj.weight" for name in ("gate", "up"))
        return traced if gate in shapes else traced | {gate: traced[up], up: traced[gate]}

    monkeypatch.setattr("hubquant.plugin_tools.deriving.from_mlx.trace", swapped)
    monkeypatch.setattr(worker, "_is_derivable", lambda request: False)  # That would start a loader.
    cli("plan", write_family(tmp_path / "source", "olmoe")).refused("logits differ")


# In turn: transposed experts and another GELU, CLIP as transformers saves it, a grid of any size, a row of patches.
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama4", "llava", "qwen2_5_vl", "minicpmv4_6"])
def test_a_derived_tower_sees_what_its_source_does(tmp_path, model_type):
    outcome = try_family(tmp_path, model_type)
    assert (outcome.described_by, outcome.result) == ("derived", "converted with its tower"), outcome.detail


@pytest.mark.slow
def test_a_tower_is_kept_unless_it_is_dropped(tmp_path, cli):
    source = write_family(tmp_path / "source", "llava")
    result = hubquant.convert(source, output="whole")
    assert result.plan.artifacts[0].runtimes == ["mlx-lm", "mlx-vlm"]
    card = (result.output / "README.md").read_text()
    assert "With an image, they were as close." in card
    assert "mlx_vlm.generate" in card
    assert cli("verify", result.output, "--source", source, "--json").json["compared"]
    text_only = hubquant.convert(source, output="text", drop=["vision"]).plan
    assert (text_only.artifacts[0].vision, text_only.artifacts[0].runtimes) == (False, ["mlx-lm"])
    assert not any("no effect" in note or "left out" in note for note in text_only.notes)


@pytest.mark.slow
def test_a_family_that_only_mlx_vlm_has_converts_without_its_tower(tmp_path):
    source = write_family(tmp_path / "source", "glm_ocr")
    artifact = hubquant.convert(source, output="text", drop=["vision"]).plan.artifacts[0]
    assert (artifact.vision, artifact.runtimes) == (False, ["mlx-vlm"])


@pytest.mark.slow
def test_a_fault_in_a_tower_fails_the_check_with_an_image(tmp_path, cli, monkeypatch):
    def swapped(sanitize, shapes):
        traced = tracing.trace(sanitize, shapes)
        keys, values = (f"vision_tower.vision_model.encoder.layers.1.self_attn.{name}_proj.weight" for name in "kv")
        is_source = shapes.get("vision_tower.vision_model.embeddings.patch_embedding.weight", (0, 0))[1] == 3
        return traced | {keys: traced[values], values: traced[keys]} if is_source else traced

    monkeypatch.setattr("hubquant.plugin_tools.deriving.from_mlx.trace", swapped)
    is_faithful = preparing._is_faithful
    monkeypatch.setattr(preparing, "_is_faithful", lambda to, *rest: to.name == "mlx" and is_faithful(to, *rest))
    (outcome := cli("plan", write_family(tmp_path / "source", "llava"))).refused("With an image", "--drop vision")
    assert sentences(outcome) == 2


@pytest.mark.slow
def test_a_tower_that_cannot_be_derived_is_not_dropped_unasked(tmp_path, cli):
    source = write_family(tmp_path / "source", "llava")
    rewrite(source, lambda tensors: tensors.pop("multi_modal_projector.linear_2.bias"))
    (outcome := cli("plan", source)).refused("mlx-vlm needs", "linear_2.bias", "--drop vision")
    assert sentences(outcome) == 2
    assert cli("plan", source, "--drop", "vision").status == 0


def test_a_tower_needs_mlx_vlm_to_be_installed(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(worker, "find_spec", lambda name: None)
    cli("plan", write_family(tmp_path / "source", "llava")).refused("pip install mlx-vlm", "--drop vision")


@pytest.mark.slow
def test_the_card_says_that_mlx_vlm_has_no_such_tower(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "is_in_mlx_vlm", lambda config: False)
    result = hubquant.convert(write_family(tmp_path / "source", "llava"))
    assert "The vision tower is left out, because mlx-vlm" in (result.output / "README.md").read_text()


@pytest.mark.slow
def test_a_tower_that_transformers_lacks_is_compared_by_its_tensors(tmp_path, monkeypatch):
    source = write_family(tmp_path / "source", "muse_glimmer")
    for module in (describing, shrunken_check):
        monkeypatch.setattr(module, "is_language_model", lambda config: False)
    report = hubquant.plan(source)
    assert report.artifacts[0].vision
    assert any("The tower's tensors were equal. No image was run" in note for note in report.notes)


@pytest.mark.slow
def test_a_cache_that_forgets_too_early_fails_the_check_past_the_window(tmp_path, cli, monkeypatch):
    source = write_family(tmp_path / "source", "cohere2")
    assert any("sliding_window (4096) lowered to 24" in note for note in hubquant.plan(source).notes)
    monkeypatch.setenv("HUBQUANT_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(preparing, "_is_faithful", lambda *_: False)
    monkeypatch.setattr(cohere2, "RotatingKVCache", lambda max_size, keep: RotatingKVCache(max_size // 2, keep))
    cli("plan", source).refused("sliding_window (4096)", "in a long text")


def test_the_check_is_cached_by_config_and_library_versions(tmp_path, derivations, monkeypatch):
    source = write_family(tmp_path / "source", "olmo2")
    hubquant.plan(source)
    hubquant.convert(shutil.copytree(source, "fine-tune"), preset="3.5bpw")
    assert len(derivations) == 1
    edit_config(source, lambda config: config.update(rms_norm_eps=1e-3))
    hubquant.plan(source)
    monkeypatch.setattr(lookup, "version", lambda library: "99")
    hubquant.plan(source)
    assert len(derivations) == 3
    for file in tmp_path.glob("cache/proofs-*/*"):
        file.write_text('{"description": 1')
    assert hubquant.plan(source).model_type == "olmo2"


def test_roles_are_good_enough_for_a_mean_width(tmp_path):
    report = hubquant.plan(write_family(tmp_path / "source", "dots1"), preset="3.5bpw")
    roles = {role.role for role in report.artifacts[0].roles}
    assert roles >= {"embedding", "attention", "routed expert", "shared expert", "head"}
    assert "projection" not in roles
    assert 3.5 <= report.bpw < 3.8
    assert report.modules["lm_head"]["bits"] == 4
    assert report.modules["model.layers.1.mlp.experts.up_proj"]["bits"] == 3


def test_the_plan_and_the_card_say_what_was_checked(tmp_path, cli):
    result = hubquant.convert(source := write_family(tmp_path / "source", "phi"))
    card = (result.output / "README.md").read_text()
    for text in (card, " ".join(cli("plan", source).out.split())):
        assert "derived from mlx-lm" in text
        assert "within 0.1% of its source's in transformers" in text
    assert "| Loads in (checked on a shrunken copy) | mlx-lm |" in card
    assert cli("verify", result.output, "--source", source, "--json").json["compared"]
    assert cli("plugins", "check", source, "--json").json["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "format"), [("starcoder2", "auto-round"), ("olmoe", "compressed-tensors")])
def test_transformers_loads_a_derived_family(tmp_path, model_type, format):
    result = hubquant.convert(source := write_family(tmp_path / "source", model_type), format=format)
    assert result.plan.artifacts[0].runtimes == ["transformers"]
    expected = loading.run_in_torch(loading.load_in_transformers(source)[0], TOKENS)
    assert logit_distance(loading.run_in_subprocess(result.output.absolute(), "transformers", TOKENS), expected) < 0.03


def test_a_tower_whose_rows_transformers_reorders_is_not_derived(tmp_path):
    source = open_source(write_family(tmp_path / "source", "mistral_large4"))  # Its plugin is passed over.
    shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    refusal = derive_here(lookup.DerivationRequest("auto-round", dict(source.config), shapes)).refusal
    assert "as it loads the tower" in refusal


def test_a_stray_tensor_and_an_untied_copy_stop_the_run(tmp_path, cli):
    source = write_family(tmp_path / "source", "olmo2", tie_word_embeddings=False)
    rewrite(source, lambda tensors: tensors.update({"model.extra.weight": torch.ones(3)}))
    cli("plan", source).refused("model.extra.weight", "--drop")
    assert cli("plan", source, "--drop", "model.extra.*").status == 0
    source = write_family(tmp_path / "tied", "starcoder2", tie_word_embeddings=True)
    rewrite(source, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + 1}))
    cli("convert", source).refused("lm_head.weight")


def test_a_repos_code_is_never_run(tmp_path):
    source = write_family(tmp_path / "source", "olmo2")
    (source / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(source, lambda config: config.update(model_file="model.py", auto_map={"AutoConfig": "model.Config"}))
    assert "model_file" not in (hubquant.convert(source).output / "config.json").read_text()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5", "is_encoder_decoder": True},
        {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
        {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
        {"model_type": "bert", "architectures": ["BertModel"]},
        {"model_type": "vit"},
    ],
)
def test_what_is_no_language_model_is_refused_in_one_sentence(tiny, cli, config):
    source = tiny()
    edit_config(source, lambda old: (old.clear(), old.update(config)))
    outcome = cli("plan", source)
    outcome.refused(config["model_type"], "not a decoder-only language model")
    assert outcome.err.partition("error: ")[2].count(".") == 1


def test_a_missing_extra_is_named(tmp_path, cli, monkeypatch):
    source, find = write_family(tmp_path / "source", "olmo2"), lookup.find_spec
    monkeypatch.setattr(lookup, "find_spec", lambda name: None if name == "mlx_lm" else find(name))
    cli("plan", source).refused("olmo2", "install", "mlx-lm")


@pytest.mark.slow
def test_gpt2_converts_with_no_plugin_and_speaks(real_model):
    source = real_model("openai-community/gpt2")
    script = "import sys, hubquant; hubquant.convert(sys.argv[1], output='out', preset='8bit'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not {"torch", "transformers", "mlx"} & {*done.stdout.split()}
    assert "five" in mlx_lm.generate(*mlx_lm.load("out"), "one, two, three, four,", max_tokens=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        NoRoomError("The disk has 1 MB free."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_a_lack_of_disk_or_memory_is_not_remembered_as_a_refusal(monkeypatch, fault):
    def fail(*_, **__):
        raise fault

    monkeypatch.setenv("HUBQUANT_CACHE", str(Path("cache").resolve()))
    derive_in_this_process(monkeypatch)
    source = write_family(Path("source"), "helium", rms_norm_eps=3e-6)
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.plugin_tools.deriving.shrunken_check.convert", fail)
        with pytest.raises(type(fault), match=str(fault.args[-1])):
            hubquant.plan(source)
    assert hubquant.plan(source).modules
