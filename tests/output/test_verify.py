"""`verify` must fail for each kind of damage."""

import shutil
from pathlib import Path

import pytest

import hubquant
from hubquant.quants.integers import Affine
from support.outputs import edit_json, edit_shard, span
from support.tiny import INDEX, rewrite

SHARD = "model.safetensors"
GATE, UP = "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"


def swap(header, data):
    gate, up = span(header, f"{GATE}.weight"), span(header, f"{UP}.weight")
    data[gate], data[up] = data[up], data[gate]


def swap_offsets(header, _):
    header[f"{GATE}.weight"], header[f"{UP}.weight"] = header[f"{UP}.weight"], header[f"{GATE}.weight"]


def zero(header, data):
    where = span(header, f"{UP}.scales")
    data[where] = bytes(len(data[where]))


def flip_one_bit(header, data):
    data[span(header, f"{UP}.weight").stop - 1] ^= 1


def relabel(header, _):
    header[f"{UP}.scales"]["dtype"] = "F16"


@pytest.mark.parametrize("damage", [swap, swap_offsets, zero, flip_one_bit, relabel])
def test_a_changed_tensor_is_named(tiny, cli, damage):
    output = hubquant.convert(tiny()).output
    assert cli("verify", output).status == 0
    edit_shard(output / "model.safetensors", damage)
    cli("verify", output).refused(UP, status=1)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-2]), "truncated"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda f: shutil.copy(f / "model.safetensors", f / "model-old.safetensors"), "model-old.safetensors"),
        (lambda f: edit_json(f / INDEX, lambda index: index["weight_map"].pop(f"{UP}.biases")), f"{UP}.biases"),
        (lambda f: edit_json(f / "config.json", lambda c: c["quantization"][UP].update(bits=3)), UP),
        (lambda f: edit_json(f / "config.json", lambda c: c["quantization"][UP].update(bits=8, group_size=32)), UP),
        (lambda f: edit_json(f / "config.json", lambda c: c["quantization"].pop(UP)), UP),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(quantization=4)), "config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json"),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(rope_theta=1)), "config.json is not what"),
        (lambda f: (f / "tokenizer.json").write_text(""), "tokenizer.json"),
    ],
)
def test_files_that_disagree_are_named(tiny, cli, damage, words):
    output = hubquant.convert(tiny()).output
    damage(output)
    cli("verify", output).refused(words, status=1)


def test_a_mended_template_is_pointed_out_and_passes(tiny):
    output = hubquant.convert(tiny()).output
    edit_json(output / "tokenizer_config.json", lambda config: config.update(chat_template="{{ messages }}"))
    edit_json(output / "config.json", lambda _: None)  # Only its layout changes.
    assert [note for note in hubquant.verify(output).notes if "edited" in note and "tokenizer_config" in note]


def test_the_drafter_is_checked_too(tiny, cli):
    output = hubquant.convert(tiny("qwen3_5")).output
    edit_shard(output / "mtp/model.safetensors", lambda _, data: data.reverse())
    cli("verify", output).refused("mtp", status=1)


def test_it_says_whether_the_source_was_at_hand(tiny, cli):
    source = tiny("qwen3_5_moe")
    result = hubquant.convert(source)
    alone = cli("verify", result.output, "--json").json
    assert alone["compared"] == 0
    assert "not on this machine" in alone["notes"][0]
    beside = cli("verify", result.output, "--source", source, "--json").json
    assert beside["compared"] == result.verification.compared > 0
    assert beside["notes"] == []


@pytest.mark.parametrize("preset", ["2bit", "8bit"])
def test_another_source_of_the_same_shape_is_told_apart(tiny, cli, preset):
    output = hubquant.convert(tiny(), preset=preset).output
    cli("verify", output, "--source", tiny(name="other", seed=1)).refused("embed_tokens differs", status=1)


@pytest.mark.parametrize("fault", [lambda rows: rows[::-1].copy(), lambda rows: rows * 0])
def test_a_faulty_kernel_ends_the_conversion(tiny, cli, monkeypatch, fault):
    encode = Affine.encode
    monkeypatch.setattr(Affine, "encode", lambda self, rows, backend: encode(self, fault(rows), backend))
    cli("convert", tiny(), "--preset", "2bit").refused("differs from the source", status=1)


def test_a_folder_without_a_readable_manifest_is_bad_input(tiny, cli):
    source = tiny()
    cli("verify", source).refused("hubquant.json")
    output = hubquant.convert(source).output
    edit_json(output / "hubquant.json", lambda manifest: manifest.update(format_version=99))
    cli("verify", output).refused("newer", "Update")
    (output / "hubquant.json").write_text("{}")
    cli("verify", output).refused("damaged")


def sentencepiece():
    """The three kinds of field of a real model, each with its key and length."""
    return b"\n\x05\n\x03<s>" * 50 + b"\x12\x02\x18\x02" + b"\x1a\x02\x18\x01"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.model", sentencepiece()[:100], "cut short"),
        ("tokenizer.model", sentencepiece()[:70], "cut short"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("merges.txt", b"a b\n", "shorter"),
        ("chat_template.jinja", b"", "empty"),
        ("chat_template.jinja", b"{% for message in messages %}{{ mess", "not valid Jinja"),
        ("tokenizer_config.json", b'{"chat_template": " "}', "empty"),
        ("tokenizer_config.json", b'{"chat_template": [{"name": "default", "template": ""}]}', "empty"),
        ("tokenizer.json", b"{}", "empty"),
        ("x_config.json", b"not JSON", "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_broken_side_file_is_named(tiny, cli, file, content, words):
    source = tiny("qwen3_5")
    (source / "tokenizer.model").write_bytes(sentencepiece())
    (source / "merges.txt").write_text("a b\nb c\n")
    output = hubquant.convert(source).output
    assert cli("verify", output).status == 0
    (output / file).write_bytes(content)
    cli("verify", output).refused(file, words, status=1)


def test_a_sound_file_that_was_added_or_extended_is_pointed_out_and_passes(tiny):
    source = tiny()
    (source / "tokenizer.model").write_bytes(sentencepiece())
    output = hubquant.convert(source).output
    (output / "tokenizer.model").write_bytes(b"\n\x03\n\x01x" + sentencepiece())
    template = "{% for m in messages %}{% generation %}{% break %}{% endgeneration %}{% endfor %}"
    (output / "chat_template.jinja").write_text(template)
    edited, added = hubquant.verify(output, source=source).notes
    assert "tokenizer.model was edited" in edited
    assert "chat_template.jinja was added" in added


@pytest.mark.parametrize("named", ["folder", "org/model"])
@pytest.mark.parametrize("command", ["verify", "eval"])
def test_a_light_fine_tune_is_not_taken_for_the_source(hub, tiny, cli, named, command):
    source = tiny()
    hub.add_repo("org/model", source)
    output = hubquant.convert(source if named == "folder" else named, preset="2bit").output
    card = (output / "README.md").read_text()
    assert cli("verify", output, "--source", source).status == 0
    rewrite(source, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].mul_(1.02))
    cli(command, output, "--source", source).refused("another model", "v_proj", "--source", status=1)
    assert (output / "README.md").read_text() == card


@pytest.mark.slow
@pytest.mark.parametrize("layer", range(5))
def test_a_fine_tune_of_any_one_layer_is_told_from_a_hub_source(hub, tiny, cli, layer):
    source = tiny(num_hidden_layers=5)
    hub.add_repo("org/model", source)
    output = hubquant.convert("org/model", preset="2bit").output
    rewrite(source, lambda tensors: tensors[f"model.layers.{layer}.self_attn.q_proj.weight"].mul_(1.02))
    cli("verify", output, "--source", source).refused("another model", status=1)


def test_the_same_weights_with_another_config_are_not_evaluated_against(tiny, cli):
    source = tiny()
    output = hubquant.convert(source).output
    edit_json(source / "config.json", lambda config: config.update(rope_theta=100.0))
    cli("eval", output, "--source", source).refused("another config.json")


@pytest.mark.parametrize("how", ["renamed", "in place"])
def test_a_source_that_is_replaced_during_the_run_stops_it(tiny, how):
    source, other = tiny(), tiny(name="other")
    rewrite(other, lambda tensors: [tensor.mul_(1.03) for tensor in tensors.values() if tensor.ndim == 2])

    class Replacing(hubquant.Progress):
        def stage(self, *arguments):
            (Path.replace if how == "renamed" else shutil.copyfile)(other / SHARD, source / SHARD)
            return super().stage(*arguments)

    with pytest.raises(hubquant.InputError, match=f"{SHARD} changed while it was read"):
        hubquant.convert(source, output="out", progress=Replacing())
    assert not Path("out").exists()


def test_a_source_whose_permissions_change_during_the_run_converts(tiny):
    source = tiny()

    class Protecting(hubquant.Progress):
        def stage(self, *arguments):
            (source / SHARD).chmod(0o444)
            return super().stage(*arguments)

    assert hubquant.convert(source, progress=Protecting()).verification.compared
