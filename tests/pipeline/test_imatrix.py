"""The importance matrix that GGUF output ships, and `--imatrix`."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hubquant
from hubquant.calibration.session import Session
from hubquant.pipeline.shard_maker import ShardMaker
from support.calibrating import QUICK, write_texts
from support.faults import count_shards
from support.gguf_judges import decoded, first_file, keys_in, tensors_in
from support.imatrices import dat_bytes, entries_in, made_up_entries, write_gguf
from support.outputs import read_json, weight_files
from support.tiny import write_tiny
from support.tiny_hybrids import write_hybrid

FOLDER, REPO = Path("model-GGUF"), "me/model-GGUF"
MATRIX = FOLDER / "imatrix.gguf"
GGUF = {"format": "gguf", "preset": "Q4_0"}
EXPERTS, DENSE = "blk.0.ffn_up_exps.weight", "blk.1.attn_q.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("sources") / "model", "granitemoe")


@pytest.fixture(scope="module")
def plain_file(source, tmp_path_factory):
    return first_file(hubquant.convert(source, **GGUF, method="rtn", output=tmp_path_factory.mktemp("plain")))


@pytest.fixture
def entries(plain_file):
    return made_up_entries(plain_file)


@pytest.fixture
def given(entries):
    return write_gguf("given.gguf", entries).absolute()


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """Lists the shape of the text of each pass that collects importances."""
    shapes, start = [], Session.importances
    monkeypatch.setenv("HUBQUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Session, "importances", lambda *given: shapes.append(tuple(given[2].shape)) or start(*given))
    return shapes


def weights(result):
    return {name: (result.output / name).read_bytes() for name in result.plan.artifacts[0].shards}


# What a conversion ships.


@pytest.mark.parametrize("method", ["imatrix", "gptq"])
def test_a_calibrated_conversion_ships_a_matrix_without_local_paths(source, method):
    write_texts()
    options = {**GGUF, **QUICK, "method": method, "calibration": Path("seen.txt").absolute()}
    hubquant.convert(source, **options)
    keys = keys_in(MATRIX)
    assert [keys[f"imatrix.{key}"] for key in ("datasets", "chunk_count", "chunk_size")] == [["seen.txt"], 8, 64]
    assert entries_in(MATRIX)[DENSE][1].tolist() == [512]
    assert entries_in(MATRIX)[EXPERTS][1].sum() == 2 * 512
    manifest = read_json(FOLDER / "hubquant.json")
    assert manifest["files"]["imatrix.gguf"] == MATRIX.stat().st_size
    assert "other_files" not in manifest
    assert (FOLDER / "README.md").read_text().count("[imatrix.gguf](imatrix.gguf)") == 1
    assert hubquant.verify(FOLDER, source=source).notes == []
    grown = hubquant.plan(source, **options).disk_bytes - hubquant.plan(source, **GGUF).disk_bytes
    assert grown > MATRIX.stat().st_size


@pytest.mark.defaults
def test_a_ladder_with_two_methods_runs_one_pass_and_ships_its_importances(source, passes):
    ladder = hubquant.convert(source, format="gguf,mlx", preset="Q4_0,2.5bpw")
    methods = {(result.plan.format, result.plan.method) for result in ladder.conversions}
    assert ("gguf", "imatrix") in methods
    assert ("mlx", "gptq") in methods
    shipped = MATRIX.read_bytes()
    hubquant.convert(source, format="gguf", preset="Q4_0", method="gptq", samples=32, output="named")
    assert len(passes) == 1
    assert Path("named/imatrix.gguf").read_bytes() == shipped


@pytest.mark.parametrize(
    ("kind", "format"),
    [("granitemoe", "gguf"), ("granitemoe", "mlx"), ("qwen3_5", "gguf"), ("qwen3_5", "mlx"), ("qwen3_next", "gptq")],
)
def test_our_own_file_gives_the_bytes_that_the_pass_gave(tiny, kind, format):
    model = tiny(kind, "model", **({"linear_key_head_dim": 64} if "qwen" in kind else {}))
    by_pass = hubquant.convert(model, **GGUF, method="imatrix", **QUICK)
    options = GGUF if format == "gguf" else {"format": format, "preset": "4bit"}
    if format != "gguf":
        by_pass = hubquant.convert(model, **options, method="imatrix", **QUICK)
    by_file = hubquant.convert(model, **options, imatrix=MATRIX, output="again")
    assert weights(by_file) == weights(by_pass) != weights(hubquant.convert(model, **options, output="plain"))
    assert format != "gguf" or Path("again/imatrix.gguf").read_bytes() == MATRIX.read_bytes()


def test_a_format_that_splits_a_fused_matrix_gets_its_importances():
    write_hybrid(Path("model"), "granitemoehybrid-dense")
    hubquant.convert("model", **GGUF, method="imatrix", **QUICK)
    by_pass = hubquant.convert("model", format="mlx", method="imatrix", **QUICK)
    assert weights(hubquant.convert("model", format="mlx", imatrix=MATRIX, output="again")) == weights(by_pass)


def test_the_matrix_stays_as_long_as_a_calibrated_preset_does(hub, source, given):
    hubquant.convert(source, **GGUF, imatrix=given, push=True)
    shipped = MATRIX.read_bytes()

    def is_shipped():
        manifest, files = read_json(FOLDER / "hubquant.json"), hub.files(REPO)
        signs = {MATRIX.exists(), "imatrix.gguf" in manifest["files"], b"imatrix.gguf" in files["README.md"]}
        assert signs == {files.get("imatrix.gguf") == shipped}
        return signs.pop()

    assert is_shipped()
    hubquant.convert(source, format="gguf", preset="Q8_0", push=True)
    assert is_shipped()
    hubquant.convert(source, format="gguf", preset="Q5_0", push=True, output="elsewhere")
    assert is_shipped()
    (refreshed,) = hubquant.convert(
        source, format="gguf", preset="Q4_0,", imatrix=given, tags="x", push=True
    ).conversions
    assert refreshed.reused
    assert is_shipped()
    hubquant.push(FOLDER, repo="me/second")
    assert hub.files("me/second")["imatrix.gguf"] == shipped
    with pytest.raises(hubquant.InputError, match="calibrated with imatrix"):
        hubquant.convert(source, **GGUF, push=True, output="plain")
    hubquant.convert(source, **GGUF, push=True, force=True)
    assert not is_shipped()


def test_a_relayed_push_ships_the_matrix(hub, source):
    hubquant.convert(source, **GGUF, method="imatrix", **QUICK, output="local")
    hubquant.convert(source, **GGUF, method="imatrix", **QUICK, push=True, max_disk="1GB", shard_size="150kB")
    assert hub.files(REPO)["imatrix.gguf"] == Path("local/imatrix.gguf").read_bytes()


def test_a_truncated_matrix_fails_verification_and_a_missing_one_does_not(source, given):
    hubquant.convert(source, **GGUF, imatrix=given)
    MATRIX.write_bytes(MATRIX.read_bytes()[:-100])
    with pytest.raises(hubquant.VerificationError, match=r"imatrix\.gguf is truncated"):
        hubquant.verify(FOLDER)
    for _ in range(2):
        assert hubquant.convert(source, format="gguf", preset="Q4_0,", imatrix=given).conversions[0].reused
    assert (FOLDER / "replaced" / "imatrix.gguf").exists()
    assert "imatrix.gguf" not in read_json(FOLDER / "hubquant.json")["files"]
    hubquant.convert(source, **GGUF, imatrix=given)
    MATRIX.unlink()
    assert hubquant.verify(FOLDER, source=source).compared


def test_no_command_takes_the_matrix_for_a_model(cli, source, given):
    hubquant.convert(source, **GGUF, imatrix=given)
    for command in ("eval", "compare"):
        cli(command, MATRIX, "--source", source).refused("is an importance matrix")
    cli("verify", MATRIX).refused("imatrix.gguf")
    listed = cli("compare", FOLDER, "--source", source, "--samples", 2, "--seq-len", 32, "--json").out
    assert "model-Q4_0.gguf" in listed
    assert "imatrix.gguf" not in listed


# --imatrix.


@pytest.mark.parametrize("format", ["mlx", "gguf", "gptq", "auto-round"])
def test_a_given_matrix_needs_neither_torch_nor_transformers(source, given, format):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); import hubquant;"
        f"hubquant.convert({str(source)!r}, format={format!r}, preset='4bit', imatrix={str(given)!r}, output='out')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    manifest = read_json(Path("out/hubquant.json"))
    assert manifest["settings"].items() >= {"method": "imatrix", "imatrix": "given.gguf"}.items()
    assert "asked_method" not in manifest["settings"]
    assert "--imatrix path/to/given.gguf" in Path("out/README.md").read_text()
    for file in Path("out").iterdir():
        assert not any(word in file.read_bytes() for word in (str(given.parent).encode(), b"someone"))
    assert hubquant.verify("out", source=source).compared


def test_the_columns_that_matter_are_rounded_better(source, plain_file, entries, given):
    exact = decoded(tensors_in(first_file(hubquant.convert(source, format="gguf", preset="bf16")))[EXPERTS])

    def cost(file):
        return ((decoded(tensors_in(file)[EXPERTS]) - exact) ** 2 * entries[EXPERTS][0][:, None]).sum()

    assert cost(first_file(hubquant.convert(source, **GGUF, imatrix=given))) < 0.8 * cost(plain_file)


def test_both_layouts_and_joined_experts_give_the_same_bytes(source, entries):
    entries[EXPERTS.replace("up", "gate")] = entries[EXPERTS]
    Path("old.dat").write_bytes(dat_bytes(entries))
    expected = weights(hubquant.convert(source, imatrix=write_gguf("new.gguf", entries)))
    assert weights(hubquant.convert(source, imatrix="old.dat", output="dat")) == expected
    del entries[EXPERTS.replace("up", "gate")]
    entries[EXPERTS.replace("up", "gate_up")] = entries.pop(EXPERTS)
    assert weights(hubquant.convert(source, imatrix=write_gguf("joined.gguf", entries), output="joined")) == expected


def test_a_repo_gives_its_matrix(cli, hub, source, given):
    expected = weights(hubquant.convert(source, imatrix=given))
    hub.add_repo("org/one-GGUF", {"model-imatrix-Q4_0.gguf": b"a model", "model.imatrix": given.read_bytes()})
    hub.add_repo("org/two-GGUF", {"a.imatrix": b"", "sub/imatrix.dat": given.read_bytes()})
    hub.add_repo("org/none-GGUF", {"model-Q4_0.gguf": b"a model"})
    assert weights(hubquant.convert(source, imatrix="org/two-GGUF:sub/imatrix.dat", output="two")) == expected
    assert weights(hubquant.convert(source, imatrix="org/one-GGUF", output="one")) == expected
    assert "--imatrix org/one-GGUF:model.imatrix" in Path("one/README.md").read_text()
    cli("plan", source, "--imatrix", "org/two-GGUF").refused("several", "a.imatrix, sub/imatrix.dat")
    cli("plan", source, "--imatrix", "org/none-GGUF").refused("has no importance matrix")
    cli("plan", source, "--imatrix", "org/one-GGUF:other").refused("has no other", "model.imatrix")
    cli("plan", source, "--imatrix", "out/imatrix.dat").refused("is not a file")


def test_a_ladder_converts_again_for_other_content_and_not_for_another_name(source, plain_file, given):
    def is_reused(file):
        return hubquant.convert(source, preset="4bit,", imatrix=file).conversions[0].reused

    assert not is_reused(given)
    assert is_reused(shutil.copy(given, "renamed.gguf"))
    assert not is_reused(write_gguf(given, made_up_entries(plain_file, seed=1)))


def test_a_mirror_converts_again_only_for_another_matrix(hub, source, plain_file, given):
    files = {file.name: file.read_bytes() for file in source.iterdir()}
    hub.add_repo("org/model", files | {"README.md": b"---\nlicense: mit\n---\n"})
    entry = 'source = "org/model"\nformat = "gguf"\npresets = ["Q4_0"]\nimatrix = "given.gguf"'
    Path("mirror.toml").write_text(f'namespace = "me"\n[[model]]\n{entry}\n')

    def status():
        return hubquant.mirror("mirror.toml").results[0].status

    assert [status(), status()] == ["converted", "up-to-date"]
    first = hub.files(REPO)
    write_gguf(given, made_up_entries(plain_file, seed=1))
    assert [status(), status()] == ["converted", "up-to-date"]
    assert all(hub.files(REPO)[file] != first[file] for file in ("imatrix.gguf", "model-Q4_0.gguf"))
    assert str(given.parent).encode() not in first["hubquant.json"]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_stopped_run_keeps_its_shards_only_for_the_same_matrix(source, plain_file, given, monkeypatch, seed):
    options, made = {"imatrix": given, "shard_size": "60kB", "threads": 1}, count_shards(monkeypatch, room=3)
    with pytest.raises(OSError, match="No space"):
        hubquant.convert(source, **options)
    write_gguf(given, made_up_entries(plain_file, seed))
    made.clear()
    made.room = None
    resumed = weights(hubquant.convert(source, **options))
    assert (len(made) < len(resumed)) == (seed == 0)
    assert resumed == weights(hubquant.convert(source, **options, output="whole"))


def test_a_cluster_gets_each_shards_importances_with_its_task(source, given, monkeypatch):
    def on_cluster(maker, tasks, address, progress, advance):
        sent = [pickle.loads(pickle.dumps(task)) for task in tasks]
        assert all(len(task.importances or ()) <= len(task.shard.contents) for task in sent)
        return {task: maker.make([copy], progress, advance)[copy] for task, copy in zip(tasks, sent, strict=True)}

    monkeypatch.setattr(ShardMaker, "make_on_cluster", on_cluster)
    hubquant.convert(source, imatrix=given, shard_size="60kB", ray="unused", output="spread")
    assert weight_files("spread") == weight_files(hubquant.convert(source, imatrix=given, shard_size="60kB").output)


def test_an_evaluation_in_the_same_reading_changes_no_byte(source, given, passes):
    result = hubquant.convert(source, **GGUF, imatrix=given, eval=True, samples=2, seq_len=32)
    assert weights(result) == weights(hubquant.convert(source, **GGUF, imatrix=given, output="unmeasured"))
    assert MATRIX.read_bytes() == Path("unmeasured/imatrix.gguf").read_bytes()
    assert result.evaluation.kl > 0
    assert passes == []


# Bad input.


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method", "gptq"], "--method gptq cannot use"),
        (["--method", "rtn"], "--method rtn cannot use"),
        (["--measure"], "--measure runs the model"),
        (["--max-kl", "0.1"], "unless you give --preset"),
        (["--calibration", "text.txt"], "takes the place of a calibration text"),
        (["--format", "gguf", "--preset", "bf16"], "nothing to calibrate"),
    ],
)
def test_options_that_contradict_a_matrix_are_refused(cli, source, given, flags, words):
    cli("convert", source, "--imatrix", given, *flags).refused(words)


def test_a_family_without_gguf_names_is_refused_with_the_remedy(cli, given):
    write_hybrid(Path("model"), "deepseek_v32")
    cli("plan", "model", "--imatrix", given).refused("deepseek_v32", "Use --method imatrix without --imatrix")


@pytest.mark.parametrize("layout", ["gguf", "dat"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({DENSE: (np.ones((1, 96)), np.ones(1))}, [DENSE, "96 values", "needs 128"]),
        ({EXPERTS: (np.ones((8, 128)), np.ones(8))}, [EXPERTS, "4"]),
        ({DENSE: None}, ["no entry for", DENSE]),
        ({"blk.2.attn_q.weight": (np.ones((1, 128)), np.ones(1))}, ["more layers", "blk.2.attn_q.weight"]),
    ],
)
def test_another_models_matrix_is_refused_by_name_before_any_work(cli, source, entries, layout, changes, words):
    entries = {name: entry for name, entry in (entries | changes).items() if entry}
    write_gguf("other", entries) if layout == "gguf" else Path("other").write_bytes(dat_bytes(entries))
    for command in ("plan", "convert"):
        cli(command, source, "--imatrix", "other").refused(*words)
    assert [path.name for path in Path().iterdir()] == ["other"]


def test_a_matrix_may_lack_routers_and_have_a_drafter(source, entries):
    drafter = dict.fromkeys(["blk.2.attn_q.weight", "blk.2.nextn.eh_proj.weight"], entries[DENSE])
    entries = {name: entry for name, entry in entries.items() if "gate_inp" not in name} | drafter
    assert hubquant.plan(source, **GGUF, imatrix=write_gguf("other", entries)).method == "imatrix"


def test_a_models_file_is_refused(cli, source, plain_file):
    cli("plan", source, "--imatrix", plain_file).refused("is a GGUF model")


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0, 0.0])
def test_unusable_importances_give_finite_weights_and_a_note(source, entries, name, value):
    entries[name][0][0, :: 1 if value == 0 else 7] = value
    entries["blk.1.ffn_down_exps.weight"][1][0] = value
    result = hubquant.convert(source, **GGUF, imatrix=write_gguf("bad.gguf", entries))
    assert any("importances" in note and name.removesuffix(".weight") in note for note in result.plan.notes)
    assert all(np.isfinite(decoded(tensor)).all() for tensor in tensors_in(first_file(result)).values())
    assert all(
        np.isfinite(array).all() and array.min() >= 0 for entry in entries_in(MATRIX).values() for array in entry
    )


def test_a_matrix_of_zeros_is_called_plain_rounding(source, plain_file, entries):
    zeros = {name: (0 * sums, counts) for name, (sums, counts) in entries.items()}
    result = hubquant.convert(source, **GGUF, imatrix=write_gguf("zeros.gguf", zeros))
    assert (result.plan.method, first_file(result).read_bytes()) == ("rtn", plain_file.read_bytes())
    assert not MATRIX.exists()
