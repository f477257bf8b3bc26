"""The mirror, from a Hub on loopback to the same Hub."""

import json
import os
import pickle
import random
import shutil
import sys
import time
import types
from pathlib import Path

import pytest
from huggingface_hub import HfApi

import hubquant
from hubquant.errors import Outdated
from support.mirroring import STATE
from support.outputs import weight_files
from support.tiny import rewrite, write_tiny

CARD = b"---\nlicense: mit\n---\nA model.\n"
REPO = "me/model-4bit-mlx"
MODEL = '[[model]]\nsource = "org/model"\n'
WATCH = '[[watch]]\nauthor = "org"\n'


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    def files(kind, seed):
        folder = write_tiny(tmp_path_factory.mktemp("source"), kind, seed=seed)
        return {file.name: file.read_bytes() for file in folder.iterdir()} | {"README.md": CARD}

    return {"llama": files("llama", 0), "retrained": files("llama", 1), "drafted": files("qwen3_5", 0)}


@pytest.fixture
def llama(checkpoints):
    return checkpoints["llama"]


@pytest.fixture
def mirror(hub):
    """Runs a config as a fresh machine would. Returns each repo's result."""

    def run(entries=MODEL, **flags):
        shutil.rmtree(os.environ["HF_HUB_CACHE"], ignore_errors=True)
        hub.log.clear()
        hub.sent.clear()
        Path("bot").mkdir(exist_ok=True)
        Path("bot/mirror.toml").write_text(f'namespace = "me"\n{entries}')
        return {result.repo: result for result in hubquant.mirror("bot/mirror.toml", **flags).results}

    return run


def statuses(results):
    return [result.status for result in results.values()]


def writes(hub):
    return [
        path
        for method, path, _ in hub.log
        if method not in ("GET", "HEAD") and STATE not in path and "repos/create" not in path
    ]


def weight_reads(hub):
    return [path for _, path, _ in hub.log if path.endswith(".safetensors")]


def weight_bytes_read(hub):
    return sum(size for path, size in hub.sent.items() if path.startswith("/org/") and path.endswith(".safetensors"))


def shards(hub, repo):
    return {name: content for name, content in hub.files(repo).items() if name.endswith(".safetensors")}


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def test_a_second_run_on_a_fresh_machine_reads_no_weights_and_makes_no_commit(hub, mirror, checkpoints):
    source = checkpoints["drafted"]
    hub.add_repo("org/model", source)
    config = MODEL + 'presets = ["2.5bpw", "4bit"]\n' + MODEL + 'format = "gptq"\n'
    results = mirror(config)
    assert statuses(results) == ["converted"] * 3, results
    assert [each.repo for each in results[REPO].published] == [f"{REPO}-mtp", REPO]
    assert weight_bytes_read(hub) < 1.5 * len(source["model.safetensors"])

    expected = weight_files(hubquant.convert("org/model", preset="4bit").output)
    assert shards(hub, REPO) | {f"mtp/{k}": v for k, v in shards(hub, f"{REPO}-mtp").items()} == expected

    assert statuses(mirror(config)) == ["up-to-date"] * 3
    assert weight_reads(hub) == writes(hub) == []


def test_changes_to_what_is_not_carried_cause_no_commit(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    mirror()
    reordered = json.dumps(dict(reversed(json.loads(llama["config.json"]).items()))).encode()
    hub.add_repo("org/model", llama | {"README.md": CARD + b"More.", "train.log": b"1", "config.json": reordered})
    manifest = json.loads(hub.files(REPO)["hubquant.json"]) | {"versions": {"hubquant": "0.0.1"}}
    hub.add_repo(REPO, hub.files(REPO) | {"README.md": b"Edited.", "hubquant.json": json.dumps(manifest).encode()})
    assert statuses(mirror(MODEL + 'presets = ["4 bits"]\nformat = "MLX"\nsamples = 3')) == ["up-to-date"]
    assert weight_reads(hub) == writes(hub) == []


def test_side_files_are_refreshed_in_one_commit_that_keeps_the_shards(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    mirror()
    before, commits = shards(hub, REPO), len(hub.repos[REPO].commits)
    changed = with_config(llama, eos_token_id=7) | {"NOTICE": b"New.", "README.md": CARD.replace(b"mit", b"cc0-1.0")}
    del changed["generation_config.json"]
    hub.add_repo("org/model", changed)

    assert statuses(mirror()) == ["refreshed"]
    files = hub.files(REPO)
    assert shards(hub, REPO) == before
    assert len(hub.repos[REPO].commits) == commits + 1
    assert files["NOTICE"] == b"New."
    assert b"license: cc0-1.0" in files["README.md"]
    assert json.loads(files["config.json"])["eos_token_id"] == 7
    assert "generation_config.json" not in files
    assert weight_bytes_read(hub) < len(llama["model.safetensors"]) / 2
    assert statuses(mirror()) == ["up-to-date"]


def test_new_weights_are_converted(hub, mirror, checkpoints):
    hub.add_repo("org/model", checkpoints["llama"])
    mirror()
    first = hub.repos["org/model"].head
    hub.add_repo("org/model", checkpoints["retrained"])
    assert statuses(mirror(MODEL + f'revision = "{first}"')) == ["up-to-date"]
    assert statuses(mirror()) == ["converted"]
    assert shards(hub, REPO) == weight_files(hubquant.convert("org/model").output)


def test_what_may_alter_values_is_never_refreshed(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    mirror()
    result = mirror(MODEL + "group_size = 32", dry_run=True)[REPO]
    assert result.status == "would-convert"
    assert "group_size" in result.reason
    hub.add_repo("org/model", with_config(llama, norm_is_shifted=True))
    result = mirror(dry_run=True)[REPO]
    assert result.status == "would-convert"
    assert "config.json" in result.reason


def test_shards_that_no_longer_fit_the_plan_are_converted(hub, mirror, llama, monkeypatch):
    def refuse(*args, **kwargs):
        raise Outdated("The shards differ.")

    hub.add_repo("org/model", llama)
    mirror()
    hub.add_repo("org/model", llama | {"NOTICE": b"New."})
    monkeypatch.setattr("hubquant.mirroring.update.refresh_copy", refuse)
    assert statuses(mirror()) == ["converted"]
    assert "NOTICE" in hub.files(REPO)


def test_a_recipe_is_found_beside_the_config_and_counts_by_its_content(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    Path("bot").mkdir()
    Path("bot/mine.json").write_text('{"bits": 4, "group_size": 32}')
    Path("bot/moved.json").write_text('{\r\n"bits": 4, "group_size": 32}')
    entry = MODEL + 'repo = "copy"\nrecipe = "{}.json"'
    assert statuses(mirror(entry.format("mine"))) == ["converted"]
    assert statuses(mirror(entry.format("moved"))) == ["up-to-date"]
    Path("bot/mine.json").write_text('{"bits": 3, "group_size": 32}')
    assert statuses(mirror(entry.format("mine"), dry_run=True)) == ["would-convert"]


def test_a_calibrated_copy_follows_its_text_and_its_tokenizer(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    Path("bot").mkdir()
    Path("bot/text.txt").write_text("Some words to calibrate on.\n" * 40)
    entry = MODEL + 'method = "imatrix"\ncalibration = "text.txt"\nsamples = 2\nseq_len = 16'
    assert statuses(mirror(entry)) == ["converted"]
    assert str(Path.cwd()).encode() not in hub.files(REPO)["hubquant.json"]

    hub.add_repo("org/model", llama | {"NOTICE": b"New."})
    assert statuses(mirror(entry)) == ["refreshed"]
    assert statuses(mirror(entry)) == ["up-to-date"]
    Path("bot/other.txt").write_text("Other words.\n" * 80)
    assert "calibration" in mirror(entry.replace("text.txt", "other.txt"), dry_run=True)[REPO].reason
    for changed in (with_config(llama, rms_norm_eps=0.1), llama | {"tokenizer.json": llama["tokenizer.json"] + b" "}):
        hub.add_repo("org/model", changed)
        assert statuses(mirror(entry, dry_run=True)) == ["would-convert"]
    hub.add_repo("org/model", llama | {"chat_template.jinja": b"{{ messages }}"})
    assert statuses(mirror(entry, dry_run=True)) == ["would-refresh"]


@pytest.mark.slow
def test_a_damaged_copy_is_mended(hub, mirror, checkpoints):
    hub.add_repo("org/model", checkpoints["drafted"])
    mirror()
    model, drafter = hub.files(REPO), hub.files(f"{REPO}-mtp")
    hub.add_repo(f"{REPO}-mtp", {name: data for name, data in drafter.items() if name != "tokenizer.json"})
    assert statuses(mirror()) == ["refreshed"]
    assert hub.files(f"{REPO}-mtp") == drafter
    del hub.repos[f"{REPO}-mtp"]
    assert statuses(mirror()) == ["converted"]
    assert hub.files(f"{REPO}-mtp") == drafter
    hub.add_repo(REPO, model | {"model.safetensors": b"cut"})
    assert statuses(mirror()) == ["converted"]
    assert hub.files(REPO) == model


def test_a_drafter_alone_is_mirrored(hub, mirror, checkpoints):
    hub.add_repo("org/model", checkpoints["drafted"])
    assert mirror(MODEL + 'drop = ["text"]')[f"{REPO}-mtp"].status == "converted"
    assert REPO not in hub.repos
    assert statuses(mirror(MODEL + 'drop = ["text"]')) == ["up-to-date"]


def test_a_repo_that_the_mirror_did_not_make_is_never_written_to(hub, mirror, checkpoints):
    for name, kind in (("org/model", "llama"), ("other/model", "llama"), ("org/drafted", "drafted")):
        hub.add_repo(name, checkpoints[kind])
    mirror('[[model]]\nsource = "other/model"\npresets = ["8bit"]')
    hubquant.convert("org/model", push=True)
    hub.add_repo("me/model-3bit-mlx", {"README.md": b"Mine."})
    hubquant.convert("org/drafted", drop=["text"], push=True)

    results = mirror(MODEL + 'presets = ["3bit", "4bit", "8bit"]\n[[model]]\nsource = "org/drafted"')
    assert statuses(results) == ["failed"] * 4
    assert writes(hub) == []
    assert all("is left alone" in result.reason for result in results.values())
    assert "other/model" in results["me/model-8bit-mlx"].reason


def test_a_watch_skips_with_the_reason_before_any_header_is_read(hub, mirror, llama):
    rest = {name: data for name, data in llama.items() if name != "model.safetensors"}
    sources = {
        "model_type 'alien'": (with_config(llama, model_type="alien"), {}),
        "integer codes (awq)": (with_config(llama, quantization_config={"quant_method": "awq"}), {}),
        "integer codes (MLX)": (with_config(llama, quantization={"bits": 4}), {}),
        "pickled": (rest | {"pytorch_model.bin": b"0"}, {}),
        "no config.json": ({"model.gguf": b"0"}, {}),
        "is gated": (llama, {"gated": True}),
        'add "gated"': (llama, {"gated": True, "granted": False}),
        "is private": (llama, {"private": True}),
        "is unlicensed": (llama | {"README.md": b"No terms."}, {}),
        'add "unlicensed"': (llama | {"README.md": CARD.replace(b"mit", b"unknown")}, {}),
        "max_source_size": (llama | {"model.safetensors": bytes(9_000_001)}, {}),
    }
    for number, (files, access) in enumerate(sources.values()):
        hub.add_repo(f"team/m{number}", files, **access)
    for unwatched in ("team/m-Base", "team/x", "org/m"):
        hub.add_repo(unwatched, llama)

    results = mirror('[[watch]]\nauthor = "team"\nmatch = "M*"\nexclude = ["*-base"]\nmax_source_size = "9MB"')
    assert statuses(results) == ["skipped"] * len(sources)
    assert [words for n, words in enumerate(sources) if words not in results[f"me/m{n}-4bit-mlx"].reason] == []
    assert weight_reads(hub) == writes(hub) == []


def test_copies_of_allowed_gated_and_private_sources_are_private(hub, mirror, llama):
    hub.add_repo("team/gated", llama, gated=True)
    hub.add_repo("team/private", llama | {"README.md": b""}, private=True)
    hub.add_repo("team/open", llama)
    config = '[[watch]]\nauthor = "team"\nallow = ["gated", "private", "unlicensed"]\nrepo = "{model}"'
    assert statuses(mirror(config)) == ["converted"] * 3
    assert [hub.repos[f"me/{name}"].private for name in ("gated", "private", "open")] == [True, True, False]

    hub.repos["team/open"].gated = "manual"
    hub.add_repo("team/gated", llama | {"NOTICE": b"New."}, gated=True, granted=False)
    results = mirror(config)
    assert results["me/open"].status == "refreshed"
    assert hub.repos["me/open"].private
    assert results["me/gated"].status == "failed"
    assert "Ask for access" in results["me/gated"].reason


def test_a_model_wins_over_a_watch_and_a_watch_leaves_out_the_mirrors_own_copies(hub, mirror, llama):
    hub.add_repo("me/Model", llama)
    hub.add_repo("org/model", llama)
    config = '[[watch]]\nauthor = "me"\n' + MODEL
    assert statuses(mirror(config)) == ["converted", "skipped"]
    results = mirror(config)
    assert statuses(results) == ["up-to-date", "skipped"]
    assert "[[model]] 1" in results["me/Model-4bit-mlx"].reason
    results = mirror('[[watch]]\nauthor = "me"\nmatch = "*-mlx"')
    assert statuses(results) == ["skipped", "orphaned"]
    assert "output of hubquant" in results[f"{REPO}-4bit-mlx"].reason


def test_a_dry_run_writes_nothing(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    assert statuses(mirror(dry_run=True)) == ["would-convert"]
    assert {method for method, _, _ in hub.log} <= {"GET", "HEAD"}
    assert [path.name for path in Path().rglob("*")] == ["bot", "mirror.toml"]


def test_only_work_that_succeeds_uses_the_budget_of_models(hub, mirror, llama):
    for name, files in {"b": llama, "a": llama, "broken": llama | {"model.safetensors": b"cut"}}.items():
        hub.add_repo(f"org/{name}", files)
    assert statuses(mirror("max_models = 1\n" + WATCH)) == ["failed", "converted", "deferred"]
    assert statuses(mirror("max_models = 9\n" + WATCH, max_models=1)) == ["failed", "up-to-date", "converted"]


def test_a_run_pauses_when_its_time_is_used_up_and_the_next_goes_on(hub, mirror, llama, monkeypatch):
    def let_a_day_pass(method, path, clock=time.time):
        if method == "PUT":
            monkeypatch.setattr(time, "time", lambda: clock() + 86400)

    hub.add_repo("org/a", llama)
    hub.add_repo("org/b", llama)
    hub.before = let_a_day_pass
    config = 'max_time = "5h"\n' + WATCH + 'shard_size = "20kB"'
    one_shard = hubquant.plan("org/a", shard_size="20kB").min_disk_bytes  # So that writing waits for the upload.
    results = mirror(config, max_disk=one_shard)
    assert sorted(statuses(results)) == ["deferred", "paused"]
    assert [shards(hub, repo) for repo in results if repo in hub.repos] == [{}]
    assert statuses(mirror(config)) == ["converted"] * 2


def test_a_model_that_kills_every_run_does_not_starve_the_others(hub, mirror, llama, monkeypatch):
    hub.add_repo("org/a", llama)
    hub.add_repo("org/b", llama)
    monkeypatch.setattr(HfApi, "create_commit", lambda _, repo_id, *more, **options: sys.exit(repo_id))
    monkeypatch.setattr("hubquant.mirroring.run._rng", random.Random(1))
    monkeypatch.setattr("hubquant.mirroring.state_repo.StateRepo.save", lambda _: None)
    first = set()
    for _ in range(6):
        with pytest.raises(SystemExit) as death:
            mirror(WATCH, max_time="5h")
        first.add(death.value.code)
    assert first == {"me/a-4bit-mlx", "me/b-4bit-mlx"}


def test_failures_stop_nothing_else_and_the_summary_is_still_printed(hub, cli, llama):
    hub.add_repo("org/model", llama)
    entries = '[[model]]\nsource = "org/gone"\n' + MODEL + 'set = ["nothing=4"]\nrepo = "x"\n' + MODEL + WATCH
    Path("mirror.toml").write_text(f'namespace = "me"\n{entries}')
    hub.fail("GET", "^/api/models$", 403, times=4)

    outcome = cli("mirror", "mirror.toml")
    assert outcome.status == 1
    assert "4 failed, 1 converted" in outcome.out
    assert ("org/*" in outcome.out, "me/*" in outcome.out) == (True, True)
    cli("mirror", "mirror.toml", "--max-time", "soon").refused("--max-time", "5h")
    cli("mirror", "nothing.toml").refused("nothing.toml", "No such file")

    outcome = cli("mirror", "mirror.toml", "--json")
    summary = json.loads(outcome.out)
    assert outcome.status == 1
    assert not summary["ok"]
    assert summary["counts"] == {"failed": 4, "up-to-date": 1}
    assert [result["repo"] for result in summary["results"]] == ["me/gone-4bit-mlx", "me/x", REPO, None, None]


def test_a_preset_that_is_refused_does_not_hold_up_the_sources_others(hub, mirror, llama):
    hub.add_repo("org/model", llama)
    assert statuses(mirror(MODEL + 'repo = "stranger/model"\n' + MODEL)) == ["failed", "converted"]


def test_a_bug_fails_only_its_model(hub, mirror, llama, monkeypatch):
    commit = HfApi.create_commit

    def commit_or_fail(api, repo_id, *more, **options):
        return commit(api, repo_id, *more, **options) if repo_id != "me/b-4bit-mlx" else 1 / 0

    hub.add_repo("org/a", llama)
    hub.add_repo("org/b", llama)
    monkeypatch.setattr(HfApi, "create_commit", commit_or_fail)
    results = mirror(WATCH)
    assert statuses(results) == ["failed", "converted"]
    assert "ZeroDivisionError" in results["me/b-4bit-mlx"].reason


def test_a_job_takes_its_files_to_another_machine_and_a_lost_node_fails_only_its_job(hub, mirror, llama, monkeypatch):
    def spread(address, function, items, progress):
        shutil.rmtree("bot")
        yield pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(items[0])))
        raise hubquant.HubquantError("A node was lost.")

    hub.add_repo("org/a", llama)
    hub.add_repo("org/b", llama)
    Path("bot").mkdir()
    Path("bot/mine.json").write_text('{"bits": 4, "group_size": 32}')
    monkeypatch.setitem(sys.modules, "hubquant.pipeline.cluster", types.SimpleNamespace(spread=spread))
    assert statuses(mirror(WATCH + 'recipe = "mine.json"', ray="127.0.0.1:0")) == ["converted", "failed"]


def test_integer_codes_that_only_the_headers_show_are_skipped(hub, mirror, tiny):
    source = tiny()
    rewrite(source, lambda tensors: tensors.update({"lm_head.weight_packed": tensors["model.norm.weight"].clone()}))
    (source / "README.md").write_bytes(CARD)
    hub.add_repo("org/model", source)
    assert statuses(mirror()) == ["skipped"]


def test_a_head_that_is_not_its_tied_embedding_is_refused_also_beside_a_copy_that_resumes(hub, mirror, tiny):
    source = tiny(tied=True)
    rewrite(source, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]}))
    (source / "README.md").write_bytes(CARD)
    hub.add_repo("org/model", source)
    entries = MODEL + MODEL + 'repo = "headless"\ndrop = ["lm_head*"]\n'
    hub.fail("POST", "headless/commit/main", status=400)
    assert statuses(mirror(entries)) == ["failed", "failed"]
    assert statuses(mirror(entries)) == ["failed", "converted"]


def test_a_calibration_outlives_a_final_commit_that_fails(hub, mirror, llama, monkeypatch):
    hub.add_repo("org/model", llama)
    entry = MODEL + 'method = "gptq"\nsamples = 2\nseq_len = 16'
    hub.fail("POST", "-mlx/commit/main", status=400)
    assert statuses(mirror(entry)) == ["failed"]
    monkeypatch.setattr("hubquant.calibration.loop.Calibration.step", lambda *_: 1 / 0)
    assert statuses(mirror(entry)) == ["converted"]
    assert list(Path(os.environ["HUBQUANT_CACHE"]).glob("work/**/.hubquant-partial")) == []


def test_the_branch_of_a_run_that_was_killed_after_its_commit_is_removed(hub, mirror, checkpoints, monkeypatch):
    hub.add_repo("org/model", checkpoints["drafted"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(HfApi, "delete_branch", lambda *_, **__: sys.exit())
        mirror()
    assert statuses(mirror(dry_run=True)) == ["up-to-date"]
    assert "hubquant-partial" in hub.repos[REPO].branches
    assert statuses(mirror()) == ["up-to-date"]
    assert [list(repo.branches) for repo in hub.repos.values()] == [["main"]] * 4


@pytest.mark.parametrize("budget", [{"max_models": 1}, {"max_time": 1e-6}])
def test_a_budget_limits_the_checking_too_and_still_lets_one_model_get_further(hub, mirror, llama, budget):
    for number in range(30):
        hub.add_repo(f"org/m{number}", llama)
    assert sorted(statuses(mirror(WATCH, **budget))) == ["converted", *["deferred"] * 29]
    assert len({path.split("/")[4] for _, path, _ in hub.log if path.startswith("/api/models/org/")}) == 1


def test_a_run_asks_once_who_it_is(hub, mirror, llama):
    hub.add_repo("org/a", llama)
    hub.add_repo("org/b", llama)
    assert statuses(mirror(WATCH + 'presets = ["3bit", "4bit"]')) == ["converted"] * 4
    assert [path for _, path, _ in hub.log].count("/api/whoami-v2") == 1


def test_a_calibrated_copy_that_lacks_its_tokenizers_code_is_only_refreshed(hub, mirror, llama):
    settings = json.loads(llama["tokenizer_config.json"]) | {"auto_map": {"AutoTokenizer": ["tokenization.T", None]}}
    source = llama | {"tokenizer_config.json": json.dumps(settings).encode()}
    entry = MODEL + 'method = "imatrix"\nsamples = 2\nseq_len = 16'
    hub.add_repo("org/model", source)
    mirror(entry)
    hub.add_repo("org/model", source | {"tokenization.py": b"# Code."})
    assert statuses(mirror(entry)) == ["refreshed"]
    assert b"--trust-remote-code" in hub.files(REPO)["README.md"]
