"""`verify` must fail for each kind of damage."""

import shutil

import pytest

import hubquant
from support.outputs import edit_json, edit_shard, span
from support.tiny import INDEX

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
    assert alone["compared"] == 0 and "not at hand" in alone["notes"][0]
    beside = cli("verify", result.output, "--source", source, "--json").json
    assert beside["compared"] == result.verification.compared > 0 and beside["notes"] == []


@pytest.mark.parametrize("preset", ["2bit", "8bit"])
def test_another_source_of_the_same_shape_is_told_apart(tiny, cli, preset):
    output = hubquant.convert(tiny(), preset=preset).output
    cli("verify", output, "--source", tiny(name="other", seed=1)).refused("embed_tokens differs", status=1)


@pytest.mark.parametrize("fault", [lambda rows: rows[::-1].copy(), lambda rows: rows * 0])
def test_a_faulty_kernel_ends_the_conversion(tiny, cli, monkeypatch, fault):
    from hubquant.formats.mlx import Mlx

    pack = Mlx.pack
    monkeypatch.setattr(Mlx, "pack", lambda self, backend, rows, job: pack(self, backend, fault(rows), job))
    cli("convert", tiny(), "--preset", "2bit").refused("differs from the source", status=1)


def test_a_folder_without_a_readable_manifest_is_bad_input(tiny, cli):
    source = tiny()
    cli("verify", source).refused("hubquant.json")
    output = hubquant.convert(source).output
    edit_json(output / "hubquant.json", lambda manifest: manifest.update(format_version=99))
    cli("verify", output).refused("newer", "Update")
    (output / "hubquant.json").write_text("{}")
    cli("verify", output).refused("damaged")
