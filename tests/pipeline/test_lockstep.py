"""Calibrating, writing and measuring over one reading of the source, and what a push does with the figures."""

import json
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from stat import S_ISREG

import numpy as np
import pytest

import hubquant
from hubquant.calibration import session, short_texts
from hubquant.calibration.kl_divergence import TracePair
from hubquant.calibration.runner import Runner
from hubquant.errors import TooLossy
from hubquant.pipeline import defaults, evaluation_request
from hubquant.pipeline.writing.shard_writer import ShardWriter
from support import tiny_dense, tiny_hybrids
from support.outputs import weight_files
from support.tiny import OTHER_KINDS, read_tensors, write_off_the_grid, write_tiny
from support.tiny_deepseek import write_deepseek
from support.tiny_dense import write_dense
from support.tiny_hybrids import write_hybrid

pytestmark = [pytest.mark.defaults, pytest.mark.slow]

ROW_BYTES = 1024  # No row of a tiny model is longer. Verification reads a few single rows again.


@pytest.fixture(autouse=True)
def _without_cached_importances():
    shutil.rmtree(Path(os.environ["HUBQUANT_CACHE"], "importances"), ignore_errors=True)


@pytest.fixture
def passes(monkeypatch):
    """An entry for each pass that collects importances."""
    started, collect = [], session.collect_importances
    monkeypatch.setattr(session, "collect_importances", lambda *given: started.append(1) or collect(*given))
    return started


def times_read(hub, source):
    """How often each byte of the source's tensors was downloaded, leaving out the requests for a single row."""
    counts = {}
    for file in source.glob("*.safetensors"):
        count = np.zeros(file.stat().st_size, int)
        for method, path, span in hub.log:
            if method == "GET" and path.startswith("/org/model/") and path.endswith(file.name):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                count[first : last + 1] += first > 8 and last - first >= ROW_BYTES
        counts[file.name] = count[8 + int.from_bytes(file.read_bytes()[:8], "little") :]
    return np.concatenate(list(counts.values()))


def open_scratch_files():
    """The files without a name that this process holds under ./work. Only Linux shows them."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if descriptor.readlink().is_relative_to(Path("work").absolute()):
                yield descriptor


def downloaded(hub, repo, folder):
    for name, data in hub.files(repo).items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
    return Path(folder)


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("qwen3_5_moe", {"linear_value_head_dim": 32})])
def test_a_streamed_ladder_reads_and_runs_the_source_once_and_has_figures_on_every_card(
    tiny, hub, passes, kind, sizes, monkeypatch
):
    monkeypatch.setattr("hubquant.pipeline.shard_maker.REMOTE_WEIGHTS", 0)  # Sampling a transposed weight reads it all.
    hub.add_repo("org/model", source := tiny(kind, tied=False, shards=3, **sizes))
    options = {"preset": "2.5bpw,5bit,8bit", "format": "mlx,gguf", "shard_size": "300kB"}
    ladder = hubquant.convert("org/model", stream=True, push=True, max_disk="200MB", **options)
    assert not ladder.failures
    # In GGUF, matrices this narrow fall back to 4 bits.
    assert [rung.plan.method for rung in ladder.conversions] == ["gptq", "imatrix", "rtn", "imatrix", "imatrix", "rtn"]
    assert len(passes) == 1
    # GGUF's projector and drafter are written before the layers. They read the tower, the embedding and the head again.
    again = ("visual", "embed_tokens", "lm_head") if kind == "qwen3_5_moe" else ()
    twice = sum(tensor.nbytes for name, tensor in read_tensors(source).items() if any(part in name for part in again))
    reads = times_read(hub, source)
    assert reads.max() == (2 if again else 1)
    assert (reads == 2).sum() <= twice
    assert not [path for method, path, _ in hub.log if method == "GET" and "partial/" in path and "receipt" not in path]

    for number, rung in enumerate(ladder.conversions):
        assert not rung.kept
        folder = downloaded(hub, rung.published[-1].repo, f"rung{number}")
        assert f"{rung.evaluation.kl:.4f}" in (folder / "README.md").read_text()
        model = folder / next(iter(rung.plan.artifacts[0].shards)) if rung.plan.variant else folder
        again = hubquant.evaluate(
            model, source=source, samples=rung.evaluation.windows, seq_len=rung.evaluation.seq_len
        )
        assert again.windows_hash == rung.evaluation.windows_hash
        assert again.kl == pytest.approx(rung.evaluation.kl, rel=1e-3)
        assert again.drift_by_layer == pytest.approx(rung.evaluation.drift_by_layer, rel=1e-3)


@pytest.mark.parametrize("method", ["imatrix", "rtn", "gptq"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_relayed_full_evaluation_has_the_bytes_and_figures_of_a_local_one_within_the_least_disk(
    tiny, hub, monkeypatch, method, tied
):
    hub.add_repo("org/model", source := tiny(tied=tied, num_hidden_layers=4))
    options = {"method": method, "eval": True, "samples": 4, "seq_len": 64, "shard_size": "120kB"}
    push = {"stream": True, "push": True, "repo": "me/out", "output": "work", **options}
    with pytest.raises(hubquant.InputError, match="--max-disk") as refusal:
        hubquant.convert("org/model", max_disk=1000, **push)
    least, used, write_step = refusal.value.needed, [], ShardWriter.write_step

    def measuring_the_disk(writer, contents):
        write_step(writer, contents)
        files = [
            *Path("work").rglob("*"),
            *open_scratch_files(),
        ]
        sizes = {}
        for file in files:
            with suppress(OSError):  # Another thread may just have uploaded and deleted it.
                if S_ISREG((status := file.stat()).st_mode):
                    sizes[status.st_ino] = min(status.st_size, 512 * status.st_blocks)
        used.append(sum(sizes.values()))

    monkeypatch.setattr(ShardWriter, "write_step", measuring_the_disk)
    relayed = hubquant.convert("org/model", max_disk=least, **push)
    assert least / 8 < max(used) <= least
    assert times_read(hub, source).max() == 1
    local = hubquant.convert(source, output="local", **options)
    assert relayed.plan.method == local.plan.method
    assert weight_files(downloaded(hub, "me/out", "copy")) == weight_files("local")
    assert relayed.evaluation.kl == pytest.approx(local.evaluation.kl, rel=1e-4)


def test_importances_are_cached_and_a_damaged_cache_is_made_again(tiny, passes):
    source = tiny()
    first = weight_files(hubquant.convert(source, output="first").output)
    hubquant.convert(source, preset="5bit", format="gguf")
    assert len(passes) == 1
    (cached,) = Path(os.environ["HUBQUANT_CACHE"], "importances").iterdir()
    data = bytearray(cached.read_bytes())
    data[300] ^= 1
    cached.write_bytes(data)
    assert weight_files(hubquant.convert(source, output="second").output) == first
    assert len(passes) == 2
    hubquant.convert(tiny(name="other", seed=1))
    assert len(passes) == 3


@pytest.mark.parametrize(("damage", "layers_run"), [(None, [2, 3]), ("1.npz", [0, 1, 2, 3])])
def test_a_stopped_pass_goes_on_at_its_layer_and_gives_the_same_bytes(tiny, monkeypatch, damage, layers_run):
    source, layer, run = tiny(num_hidden_layers=4), Runner.layer, []
    options = {"method": "imatrix", "samples": 2, "seq_len": 32}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "layer", lambda self, index, *a, **k: 1 / (index - 2) and layer(self, index, *a, **k))
        hubquant.convert(source, output="resumed", **options)
    if damage:
        next(Path("resumed").rglob(damage)).write_bytes(b"PK")
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "layer", lambda self, index, *a, **k: run.append(index) or layer(self, index, *a, **k))
        hubquant.convert(source, output="resumed", **options)
    assert run == layers_run
    monkeypatch.setenv("HUBQUANT_CACHE", str(Path("empty").absolute()))
    assert weight_files("resumed") == weight_files(hubquant.convert(source, **options).output)


@pytest.mark.parametrize("limits", [{}, {"max_disk": "100MB"}])
def test_a_ruined_copy_is_not_published_and_each_remedy_works(tiny, hub, monkeypatch, limits):
    source, options = tiny(), {"push": True, "repo": "me/out", "shard_size": "120kB", "output": "out", **limits}
    monkeypatch.setattr(evaluation_request, "RUINED_KL", 1e-6)
    with pytest.raises(TooLossy) as refusal:
        hubquant.convert(source, **options)
    for words in (f"{refusal.value.kl:.4f}", "--method best", "larger preset", "--max-kl", "--no-eval"):
        assert words in str(refusal.value)
    assert not [name for name in hub.files("me/out") if name.endswith(".safetensors")]
    assert set(hub.repos["me/out"].branches) == {"main"}

    for repo, remedy in (("me/allowed", {"max_kl": 5, "preset": "4bit"}), ("me/unmeasured", {"eval": False})):
        hubquant.convert(source, **options | {"repo": repo} | remedy)
        manifest = json.loads(hub.files(repo)["hubquant.json"])
        assert "held_back_by" not in manifest
        assert ("evaluation" in manifest["measurements"]) == ("max_kl" in remedy)


def test_a_refusal_of_the_hub_is_no_reason_to_publish_unmeasured(tiny, hub):
    hub.fail("GET", r"partial/.*\.safetensors$", 403, times=100)
    with pytest.raises(hubquant.InputError, match="403"):
        hubquant.convert(tiny(tied=True), push=True, repo="me/out", max_disk="100MB", shard_size="120kB")
    assert "hubquant.json" not in hub.files("me/out")


def test_a_drafter_alone_is_pushed_without_either_default(tiny, hub):
    result = hubquant.convert(tiny("qwen3_5"), drop=["text"], push=True)
    assert (result.plan.method, result.evaluation, len(result.published)) == ("rtn", None, 1)


def test_beside_the_default_method_the_sizes_of_an_evaluation_change_no_weight(tiny):
    source = tiny()
    evaluated = hubquant.convert(source, output="evaluated", eval=True, samples=2, seq_len=600)
    assert (evaluated.evaluation.windows, evaluated.evaluation.seq_len) == (2, 600)
    assert weight_files("evaluated") == weight_files(hubquant.convert(source).output)


def test_the_limit_is_a_kl_of_two():
    def limit(kl, **request):
        return evaluation_request.exceeded_limit(
            type("Figures", (), {"kl": kl}), evaluation_request.EvaluationRequest(**request)
        )

    assert [limit(kl, for_push=True) for kl in (1.99, 2.0, float("nan"))] == [None, 2.0, 2.0]
    assert [limit(2.5), limit(2.5, for_push=True, max_kl=3.0)] == [None, None]


def test_only_a_push_measures_by_default(tiny, hub, cli):
    source = tiny()
    assert hubquant.convert(source).evaluation is None
    assert cli("convert", source, "--push", "--no-eval", "--json").json["evaluation"] is None
    assert cli("convert", source, "--push", "--preset", "8bit", "--json").json["evaluation"]["windows"] == 8
    cli("convert", source, "--push", "--no-eval", "--max-kl", "1").refused("--no-eval", "--max-kl")


@pytest.mark.parametrize("fault", ["extra", "model", "disk"])
def test_a_push_that_cannot_measure_goes_on_and_its_card_says_so(tiny, hub, monkeypatch, cli, fault):
    source, limits = tiny(), []
    if fault == "extra":
        monkeypatch.setattr(defaults, "find_spec", lambda name: None)
    elif fault == "model":
        monkeypatch.setattr(TracePair, "advance", lambda *_, **__: 1 / 0)
    else:
        limits = ["--max-disk", max(hubquant.plan(source).artifacts[0].shards.values())]
    outcome = cli("convert", source, "--method", "rtn", "--push", "--repo", "me/out", "--json", *limits)
    assert outcome.json["evaluation"] is None
    assert outcome.err.count("The loss is not measured") == 1
    assert b"not measured" in hub.files("me/out")["README.md"]


def test_the_least_disk_of_the_plan_is_enough_for_both_defaults(tiny, hub):
    hub.add_repo("org/model", tiny(num_hidden_layers=4))
    least = hubquant.plan("org/model", shard_size="120kB").min_disk_bytes
    result = hubquant.convert("org/model", shard_size="120kB", stream=True, push=True, max_disk=least)
    assert result.plan.method == "imatrix"
    assert result.evaluation


def test_a_head_that_is_read_in_blocks_gives_the_same_figures(tiny, monkeypatch):
    source = tiny("granite")  # Its logits are scaled after the head.
    whole = hubquant.convert(source, method="rtn", eval=True, samples=2, seq_len=64)
    monkeypatch.setattr("hubquant.calibration.kl_divergence.holds_heads", lambda *_: False)
    in_blocks = hubquant.evaluate(whole.output, source=source, samples=2, seq_len=64)
    assert (in_blocks.kl, in_blocks.perplexity) == pytest.approx(
        (whole.evaluation.kl, whole.evaluation.perplexity), rel=1e-4
    )


def test_writing_beside_the_next_step_gives_the_same_bytes_and_figures(tiny, monkeypatch):
    from hubquant.pipeline.lockstep import _Driver

    source, options = (
        tiny(tied=False),
        {"preset": "3bit", "eval": True, "samples": 2, "seq_len": 64, "shard_size": "120kB"},
    )
    in_turn, take_steps = hubquant.convert(source, output="in-turn", **options), _Driver.take_steps
    monkeypatch.setattr(_Driver, "take_steps", lambda driver, spool, overlaps: take_steps(driver, spool, True))
    beside = hubquant.convert(source, output="beside", **options)
    assert weight_files("beside") == weight_files("in-turn")
    assert beside.evaluation == in_turn.evaluation


FAMILIES = {
    **{kind: partial(write_off_the_grid, write_hybrid, kind=kind) for kind in tiny_hybrids.CONFIGS},
    **{kind: partial(write_off_the_grid, write_dense, kind=kind) for kind in tiny_dense.CONFIGS},
    **{kind: partial(write_tiny, kind=kind) for kind in ("qwen3_next", *OTHER_KINDS)},
    **{name: partial(write_deepseek, release=name) for name in ("V3", "V4-Flash", "V4.1-Flash")},
}
NOT_RUNNABLE = ("V4.1-Flash",)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_relayed_with_the_figures_of_its_finished_files_or_is_rounded_plainly(hub, monkeypatch, family):
    monkeypatch.setattr(short_texts, "_MEASURED_LENGTHS", (32,))
    monkeypatch.setattr(evaluation_request, "RUINED_KL", 100)  # Some of these random models are very sensitive.
    FAMILIES[family](source := Path("source"))
    hub.add_repo("org/model", source)
    options = {"stream": True, "push": True, "repo": "me/out", "max_disk": "200MB", "accept_differences": True}
    result = hubquant.convert("org/model", shard_size="200kB", drop=["mtp"], **options)
    if family in NOT_RUNNABLE:
        assert (result.plan.method, result.evaluation) == ("rtn", None)
        return
    assert result.plan.method == "imatrix", result.plan.notes
    again = hubquant.evaluate(downloaded(hub, "me/out", "copy"), source=source, samples=8, seq_len=32)
    assert result.evaluation.kl == pytest.approx(again.kl, rel=1e-3)
    assert again.kl > 1e-5


@pytest.mark.parametrize(("preset", "method"), [("nvfp4", "rtn"), ("nvfp4", "gptq"), ("nvfp4-w4a4", "auto")])
def test_nvfp4_downloads_a_streamed_source_once(tiny, hub, monkeypatch, preset, method):
    monkeypatch.setattr("hubquant.pipeline.shard_maker.REMOTE_WEIGHTS", 0)
    monkeypatch.setattr("hubquant.checkpoints.read_ahead._GAP", 0)  # A tiny layer fits into the gap between two norms.
    hub.add_repo("org/model", source := tiny("qwen3_moe", tied=False, shards=3))
    options = {"preset": preset, "method": method, "shard_size": "30kB", "eval": False}
    options |= {} if method == "rtn" else {"samples": 2, "seq_len": 32}
    hubquant.convert("org/model", stream=True, push=True, repo="me/out", max_disk="100MB", **options)
    assert times_read(hub, source).max() == 1
    assert hubquant.verify(downloaded(hub, "me/out", "copy"), source=source).compared
    if method != "gptq":  # Its codes depend on the batch sizes, and so on the free memory.
        assert weight_files("copy") == weight_files(hubquant.convert(source, **options).output)


def test_nvfp4_downloads_twice_where_the_disk_has_no_room_for_a_layer(tiny, hub):
    hub.add_repo("org/model", source := tiny())
    options = {"preset": "nvfp4", "method": "rtn", "shard_size": "30kB", "eval": False}
    least = hubquant.plan("org/model", preset="nvfp4", method="rtn", shard_size="30kB").min_disk_bytes
    hubquant.convert("org/model", stream=True, push=True, repo="me/out", max_disk=least, **options)
    assert times_read(hub, source).max() > 1
    assert weight_files(downloaded(hub, "me/out", "copy")) == weight_files(hubquant.convert(source, **options).output)
