"""The output folder: the same bytes every time, and nothing lost or half written."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hubquant
from support.outputs import read_json, weight_files
from support.patches import set_block_size
from support.tiny import rewrite


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"threads": 1}, {"threads": 5}, {"max_memory": "150MB"}, {"backend": "torch"}, {"backend": "mlx"}]
)
def test_threads_memory_block_size_and_backend_do_not_change_the_bytes(tiny, monkeypatch, options):
    source = tiny("qwen3_5_moe")
    usual = hubquant.convert(source, output="usual", preset="3.5bpw", backend="cpu").output
    set_block_size(monkeypatch, 3000)
    device = {"device": "cpu"} if "backend" in options else {"backend": "cpu"}
    assert weight_files(hubquant.convert(source, preset="3.5bpw", **options, **device).output) == weight_files(usual)


def test_the_manifest_records_the_conversion_and_no_path(tiny, tmp_path):
    output = hubquant.convert(tiny(), output=tmp_path / "out", preset="3.5bpw", set=["*.v_proj=8"]).output
    manifest = read_json(output / "hubquant.json")
    assert manifest["format_version"] == 2
    assert manifest["source"]["name"] == "tiny"
    assert manifest["settings"].items() >= {"preset": "3.5bpw", "set": ["*.v_proj=8"], "method": "rtn"}.items()
    assert manifest["plan"]["modules"]["model.layers.0.self_attn.v_proj"] == {"bits": 8, "group_size": 64}
    assert not any(str(tmp_path).encode() in data for data in snapshot(output).values())


def test_a_folder_that_holds_something_else_needs_force_and_keeps_its_other_files(tiny, cli):
    source, folder = tiny(), Path("out")
    folder.mkdir()
    for name in ("thesis.txt", "LICENSE", "model-00009-of-00009.safetensors", "chat_template.jinja"):
        (folder / name).write_text("mine")
    before = snapshot(folder)
    cli("convert", source, "-o", folder).refused("holds something else", "--force")
    assert snapshot(folder) == before
    assert cli("convert", source, "-o", folder, "--force").status == 0
    kept = sorted(str(file) for file, data in snapshot(folder).items() if data == b"mine")
    assert kept == ["out/LICENSE", "out/replaced/chat_template.jinja", "out/thesis.txt"]


def test_another_models_output_is_something_else(tiny, cli):
    hubquant.convert(tiny(), output="out")
    cli("convert", tiny(name="other"), "-o", "out").refused("holds something else")
    cli("convert", tiny(name="second-run/tiny", seed=1), "-o", "out").refused("holds something else")


def test_a_model_and_a_drafter_share_a_folder_only_if_they_share_a_source(tiny, cli):
    llama, qwen = tiny(), tiny("qwen3_5", name="qwen")
    hubquant.convert(qwen, output="a", drop=["text"])
    cli("convert", llama, "-o", "a").refused("mtp/hubquant.json")
    hubquant.convert(llama, output="b")
    cli("convert", qwen, "-o", "b", "--drop", "text").refused("holds something else")
    hubquant.convert(qwen, output="c", drop=["mtp"])
    hubquant.convert(qwen, output="c", drop=["text"])
    assert len(weight_files("c")) == 2
    assert cli("verify", "c", "--source", qwen).status == 0


def test_converting_again_keeps_the_users_files_and_card_but_not_the_last_models_licence(tiny, cli):
    source = tiny()
    (source / "LICENSE").write_text("Of the first model.")
    output = hubquant.convert(source, output="out").output
    for name in ("README.md", "vocab.py", "chat_template_notes.md", "mine.jinja"):
        (output / name).write_text("mine")
    assert "README.old.md" in cli("convert", tiny(name="other"), "-o", output, "--force").err
    kept = sorted(file.name for file, data in snapshot(output).items() if data == b"mine")
    assert kept == ["README.old.md", "chat_template_notes.md", "mine.jinja", "vocab.py"]
    assert not (output / "LICENSE").exists()


def test_converting_again_leaves_no_stale_shard_or_drafter(tiny):
    source = tiny("qwen3_5")
    hubquant.convert(source, output="out", shard_size="50kB")
    hubquant.convert(source, output="out", drop=["mtp"])
    assert list(weight_files("out")) == ["model.safetensors"]
    assert not Path("out/mtp").exists()


def test_even_force_does_not_write_over_the_source(tiny, cli):
    source = tiny()
    before = snapshot(source)
    cli("convert", source, "-o", source, "--force").refused("the source itself")
    cli("convert", source, "-o", source / "config.json", "--force").refused("is a file")
    assert snapshot(source) == before


def test_a_failed_conversion_keeps_the_earlier_one(tiny, cli):
    source = tiny()
    before = snapshot(hubquant.convert(source, output="out").output)
    rewrite(source, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    cli("convert", source, "-o", "out").refused("model.norm.weight")
    assert snapshot("out") == before


STOPPED_MIDWAY = """
import signal, threading, time
from hubquant.cli import main
from hubquant.pipeline.writing.shard_writer import ShardFile
put = ShardFile.put
def stopping(file, *arguments):
    if "00002" in file.task.shard.file:
        time.sleep(0.3)
        signal.pthread_kill(threading.get_ident(), {signal})  # The system may pick any thread.
        time.sleep(600)  # As a thread does that waits for the network.
    return put(file, *arguments)
ShardFile.put = stopping
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_looks_unfinished_and_the_next_one_succeeds(tiny, stop, status):
    source = tiny()
    script = STOPPED_MIDWAY.format(signal=int(stop))
    flags = ["-o", "out", "--method", "rtn", "--shard-size", "50kB", "--threads", "1"]
    done = subprocess.run(
        [sys.executable, "-c", script, "convert", source, *flags],
        capture_output=True,
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == status
    assert b"Traceback" not in done.stderr
    assert (b"Run the same command again" in done.stderr) == (status == 130)
    assert list(Path().glob("out/[!.]*")) == []
    hubquant.convert(source, output="out")
    assert list(Path().glob("out/.*")) == []


def test_a_second_run_on_a_folder_is_refused_while_the_first_lives(tiny):
    source = tiny()

    class Rival(hubquant.Progress):
        def stage(self, title, total, unit="bytes"):
            with pytest.raises(hubquant.InputError, match="Another run"):
                hubquant.convert(source, output="out")
            return super().stage(title, total)

    assert hubquant.convert(source, output="out", progress=Rival()).verification.compared
