"""GGUF files and their folder: the layout, split files, several presets side by side, and verification."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hubquant
from hubquant.checkpoints.gguf_container import GgufFiles
from support.faults import count_shards
from support.gguf_judges import distance_from, first_file, keys_in, run, tensors_in
from support.judges import load_in_transformers
from support.outputs import edit_json
from support.tiny import write_tiny

FOLDER = Path("model-GGUF")
SPLIT = {"preset": "Q8_0", "shard_size": "150kB"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return write_tiny(tmp_path_factory.mktemp("sources") / "model", "llama", rope_scaling=scaling)


@pytest.fixture(scope="module")
def whole_file(source, tmp_path_factory):
    return first_file(convert(source, preset="Q8_0", output=tmp_path_factory.mktemp("whole")))


def convert(source, **choices):
    return hubquant.convert(source, format="gguf", **choices)


def contents(folder):
    return {file.name: file.read_bytes() for file in sorted(Path(folder).glob("*.gguf"))}


def header_of(data):
    return GgufFiles().read_header("x.gguf", len(data), lambda start, size: data[start : start + size])


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("choices", [{}, {"preset": "bf16"}, SPLIT])
def test_the_plan_has_the_size_of_each_file(source, choices):
    planned = hubquant.plan(source, format="gguf", **choices).artifacts[0].shards
    convert(source, **choices)
    assert {name: len(data) for name, data in contents(FOLDER).items()} == planned
    for_ollama = ["Modelfile", "template", "params"] if len(planned) == 1 else []
    assert {file.name for file in FOLDER.iterdir()} == {*planned, "README.md", "hubquant.json", *for_ollama}


def test_threads_and_memory_do_not_change_the_bytes(source, whole_file):
    assert (
        first_file(convert(source, preset="Q8_0", threads=1, max_memory="200MB")).read_bytes()
        == whole_file.read_bytes()
    )


def test_split_files_load_and_merge_into_the_whole_one(source, whole_file):
    file = first_file(convert(source, **SPLIT))
    assert len(contents(FOLDER)) == keys_in(file)["split.count"] > 3
    assert max(map(len, contents(FOLDER).values())) <= 150_000
    model = load_in_transformers(source)
    assert distance_from(model, source, file) == distance_from(model, source, whole_file)
    run("llama-gguf-split", "--merge", file, "merged.gguf")
    merged, whole = tensors_in("merged.gguf"), tensors_in(whole_file)
    assert merged.keys() == whole.keys()
    assert all(np.array_equal(merged[name].data, whole[name].data) for name in whole)


def test_a_stopped_run_makes_only_the_missing_files(source, monkeypatch):
    expected, made = contents(convert(source, output="expected", **SPLIT).output), count_shards(monkeypatch, room=3)
    with pytest.raises(OSError, match="No space"):
        convert(source, threads=1, **SPLIT)
    finished = len(list(FOLDER.rglob("*.receipt")))
    made.clear()
    made.room = None
    convert(source, **SPLIT)
    assert contents(FOLDER) == expected
    assert len(made) == len(expected) - finished < len(expected)


def test_presets_share_a_folder_and_its_card(source):
    convert(source, **SPLIT)
    (FOLDER / "mmproj-F16.gguf").write_bytes(b"someone else's")
    before = contents(FOLDER)
    convert(source)
    assert contents(FOLDER).keys() - before.keys() == {"model-Q4_K_M.gguf"}
    assert contents(FOLDER).items() > before.items()
    card = (FOLDER / "README.md").read_text()
    assert [name for name in ("model-Q8_0-00001-of", "model-Q4_K_M.gguf", "mmproj-F16.gguf") if name not in card] == []
    both, one = hubquant.verify(FOLDER, source=source), hubquant.verify(FOLDER / "model-Q4_K_M.gguf", source=source)
    assert both.tensors == 2 * one.tensors


def test_a_preset_replaces_only_its_own_files(source):
    convert(source, **SPLIT)
    kept = first_file(convert(source)).read_bytes()
    convert(source, preset="Q8_0")
    assert contents(FOLDER).keys() == {"model-Q4_K_M.gguf", "model-Q8_0.gguf"}
    assert contents(FOLDER)["model-Q4_K_M.gguf"] == kept
    assert {file.name for file in Path().iterdir()} == {FOLDER.name}


def test_a_calibrated_file_is_kept_aside_when_its_preset_is_made_again(source):
    calibrated = first_file(convert(source, method="imatrix", samples=2, seq_len=32)).read_bytes()
    convert(source, preset="Q8_0")
    assert not Path("model-GGUF.old").exists()
    convert(source)
    assert contents("model-GGUF.old").keys() == {"model-Q4_K_M.gguf", "imatrix.gguf"}
    assert contents("model-GGUF.old")["model-Q4_K_M.gguf"] == calibrated
    assert len(contents(FOLDER)) == 2


def test_a_deleted_file_leaves_the_card_with_the_next_conversion(source):
    first_file(convert(source, preset="Q8_0")).unlink()
    convert(source)
    assert "Q8_0.gguf" not in (FOLDER / "README.md").read_text()
    assert hubquant.verify(FOLDER, source=source).compared


def test_another_models_folder_is_refused(source, tiny, cli):
    before = contents(convert(source).output)
    cli("convert", tiny(seed=1), "--format", "gguf", "--preset", "Q8_0", "-o", FOLDER).refused("--force")
    assert contents(FOLDER) == before


def test_another_format_needs_force_to_replace_the_presets_and_names_each(source, cli):
    for preset in ("Q4_0", "Q8_0"):
        convert(source, preset=preset)
    before = contents(FOLDER)
    cli("convert", source, "-o", FOLDER).refused("--force")
    assert contents(FOLDER) == before
    warnings = cli("convert", source, "-o", FOLDER, "--force").err
    assert [name for name in before if name not in warnings] == []
    assert not contents(FOLDER)


def test_force_sets_aside_another_tools_file_of_the_same_name(source):
    FOLDER.mkdir()
    (FOLDER / "model-Q4_K_M.gguf").write_bytes(b"someone else's")
    convert(source, force=True)
    assert contents(FOLDER / "replaced") == {"model-Q4_K_M.gguf": b"someone else's"}
    convert(source, preset="Q8_0")
    assert "replaced/" not in (FOLDER / "README.md").read_text()


def test_the_rest_of_a_split_file_is_still_ours(source):
    first_file(convert(source, **SPLIT)).unlink()
    convert(source)
    convert(source, preset="Q8_0")
    assert contents(FOLDER).keys() == {"model-Q4_K_M.gguf", "model-Q8_0.gguf"}


@pytest.mark.parametrize(
    ("file", "change"), [("config.json", {"rope_theta": 777.0}), ("tokenizer_config.json", {"chat_template": "Hi"})]
)
def test_a_file_from_before_the_source_was_edited_is_marked(tiny, cli, file, change):
    source = tiny()
    convert(source, output=FOLDER)
    edit_json(source / file, lambda settings: settings.update(change))
    assert "as outdated" in cli("convert", source, "--format", "gguf", "--preset", "Q8_0", "-o", FOLDER).err
    assert "another version of the source than Q8" in (FOLDER / "README.md").read_text()
    convert(source, output=FOLDER)
    assert "another version" not in (FOLDER / "README.md").read_text()


def test_presets_of_other_float_types_are_of_one_version(tiny):
    source = tiny(dtype="float32")
    for preset in ("f16", "bf16", "Q8_0"):
        convert(source, preset=preset, output=FOLDER)
        assert "another version" not in (FOLDER / "README.md").read_text()


def test_slips_of_the_command_line_are_named(source, cli):
    cli("convert", source, "--format", "gguf", "-o", "out.gguf").refused("names the folder")
    cli("convert", source, "--format", "gguf", "--preset", "bf16", "--measure").refused("--measure has nothing")
    (file := first_file(convert(source))).unlink()
    cli("verify", file).refused("does not exist")


def test_evaluating_one_file_leaves_the_others_figures(source):
    files = [first_file(convert(source, preset=preset)) for preset in ("Q4_0", "Q8_0")]
    coarse, fine = (hubquant.evaluate(file, source=source, samples=2, seq_len=32).kl for file in files)
    assert 0 < 30 * fine < coarse
    card = (FOLDER / "README.md").read_text()
    assert f"| {coarse:.4f} ±" in card
    assert f"| {fine:.4f} ±" in card


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: flip(file, -100), "is not what was written"),
        (lambda file: flip(file, file.read_bytes().index(b"<|im_start|>")), "header"),
        (lambda file: flip(file, tensors_in(file)["rope_freqs.weight"].data_offset), "header"),
        (lambda file: file.write_bytes(file.read_bytes()[:-64]), "model-Q8_0.gguf"),
    ],
)
def test_verify_finds_damage_in_any_file_of_the_folder(source, whole_file, cli, damage, words):
    shutil.copytree(whole_file.parent, FOLDER)
    convert(source)
    damage(FOLDER / whole_file.name)
    cli("verify", FOLDER).refused(words, status=1)


def test_our_reader_finds_the_tensors_where_the_package_does(whole_file):
    expected = {name: (each.data_offset, each.n_bytes) for name, each in tensors_in(whole_file).items()}
    del expected["rope_freqs.weight"]
    assert {each.name: (each.offset, each.nbytes) for each in header_of(whole_file.read_bytes())} == expected


@pytest.mark.slow
@settings(max_examples=300)
@given(st.data())
def test_a_damaged_header_gives_tensors_within_the_file_or_our_error(whole_file, data):
    content = bytearray(whole_file.read_bytes())
    end = header_of(bytes(content))[0].offset
    places = st.integers(0, 600) | st.integers(end - 1500, end)  # The first keys, and the tensors' records.
    for place, byte in data.draw(st.dictionaries(places, st.integers(0, 255), min_size=1, max_size=4)).items():
        content[place] = byte
    content = bytes(content[: data.draw(st.none() | st.integers(0, end))])
    with suppress(hubquant.InputError):
        assert all(tensor.offset + tensor.nbytes <= len(content) for tensor in header_of(content))
