"""Transfers through Xet, the client's default, with the real hf_xet; and what --max-memory makes of them."""

import errno
import os
import subprocess
import sys
from math import inf
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.utils import _xet

import hubquant
from hubquant import HubquantError
from hubquant.checkpoints.xet import LEAST_MEMORY, limit_xet
from support.hub_xet import ACCESS_TOKENS, client_environment
from support.outputs import weight_files

REPO = "me/model"
MB, GB = 10**6, 10**9
MIRROR = 'namespace = "me"\n[[model]]\nsource = "me/source"\n'


@pytest.fixture(autouse=True)
def _with_xet(hub, monkeypatch, tmp_path):
    for name, value in client_environment(hub, tmp_path / "xet").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    # A process has one Xet session, so each test gets a new one, and whether it has started is asked of the client.
    forget_session(monkeypatch)
    monkeypatch.setattr("hubquant.checkpoints.xet._has_session", lambda: _xet._GLOBAL_XET_HOLDER._session is not None)
    yield
    limit_xet(None, 0)


def forget_session(monkeypatch):
    monkeypatch.setattr(_xet, "_GLOBAL_XET_HOLDER", _xet.XetSessionHolder())
    monkeypatch.setattr("hubquant.checkpoints.xet._session_memory", inf)


def published_weights(hub, repo=REPO):
    return {name: content for name, content in hub.files(repo).items() if name.endswith(".safetensors")}


def requests_for(hub, part):
    return [path for _, path, _ in hub.log if part in path]


def upload(repo, files):
    HfApi().create_repo(repo, exist_ok=True)
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    HfApi().create_commit(repo, additions, commit_message="Add files")


@pytest.fixture
def stored_in_xet(hub, tiny, monkeypatch):
    """Puts a source into Xet as me/source, and returns the weights that converting it must give."""
    folder = tiny(shards=2)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nA model.\n")
    upload("me/source", {path.name: path for path in folder.iterdir()})
    forget_session(monkeypatch)
    hub.log.clear()
    return weight_files(hubquant.convert(folder, output="local").output)


@pytest.fixture
def session_settings(monkeypatch):
    """Returns what the client's session was made with. A real one does not tell, so a stand-in takes its place."""
    monkeypatch.setattr("hf_xet.XetSession", lambda config: dict(config.items()))
    return _xet.get_xet_session


def test_the_hub_rebuilds_chunks_of_every_compression_and_repeated_ones(hub):
    rng = np.random.default_rng(0)
    noise, floats = rng.bytes(400_001), rng.normal(size=100_001).astype(np.float32).tobytes()
    for number, content in enumerate([noise, floats + b"odd", b"some text " * 50_000, floats + noise + noise]):
        upload(REPO, {f"{number}.bin": content})
        assert hub.files(REPO)[f"{number}.bin"] == content
    assert requests_for(hub, "/lfs/") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "through_xet"),
    [([], True), (["--max-disk", "1GB"], True), (["--max-disk", "1GB", "--max-memory", "200MB"], False)],
)
def test_a_push_from_the_command_line_publishes_the_converted_bytes(hub, tiny, flags, through_xet):
    source = tiny()
    expected = weight_files(hubquant.convert(source, output="local", shard_size="40KB").output)
    command = [Path(sys.executable).with_name("hubquant"), "convert", source, "--shard-size", "40KB"]
    command += ["--method", "rtn", "--no-eval"]
    done = subprocess.run([*command, "--push", "--repo", REPO, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(expected) > 1
    assert published_weights(hub) == expected
    assert bool(requests_for(hub, "/xorbs/")) == through_xet
    assert bool(requests_for(hub, "/lfs/")) != through_xet


@pytest.mark.parametrize(("limit", "through_xet"), [(None, True), ("2GB", True), ("200MB", False)])
def test_the_limit_chooses_the_way_down_and_up(hub, stored_in_xet, limit, through_xet):
    hubquant.convert("me/source", push=True, repo=REPO, max_memory=limit)
    assert published_weights(hub) == stored_in_xet
    assert bool(requests_for(hub, "/reconstructions/")) == through_xet
    assert bool(requests_for(hub, "/xorbs/")) == through_xet


@pytest.mark.parametrize(("limit", "through_xet"), [("2GB", True), ("200MB", False)])
def test_a_mirror_holds_to_the_limit(hub, stored_in_xet, limit, through_xet):
    Path("mirror.toml").write_text(MIRROR)
    (result,) = hubquant.mirror("mirror.toml", max_memory=limit).results
    assert result.status == "converted", result
    assert published_weights(hub, result.repo) == stored_in_xet
    assert bool(requests_for(hub, "/xorbs/")) == through_xet


def test_the_threads_and_the_model_take_their_memory_first(hub, tiny):
    class Watcher(hubquant.Progress):
        def stage(self, title, total, unit="bytes"):
            self.has_xet = not constants.HF_HUB_DISABLE_XET
            return super().stage(title, total, unit)

    def has_xet(output, **options):
        hubquant.convert(source, output=output, max_memory="650MB", progress=(watcher := Watcher()), **options)
        return watcher.has_xet

    source = tiny()
    assert has_xet("few", threads=1)
    assert not has_xet("many", threads=8)
    assert not has_xet("run", threads=1, method="imatrix", samples=2, seq_len=16)


@pytest.mark.parametrize(
    ("spare", "files", "connections", "buffer"),
    [(LEAST_MEMORY, 1, 1, 225 * MB), (1 * GB, 1, 7, 500 * MB), (4 * GB, 3, 40, 2 * GB), (30 * GB, 8, 64, 2 * GB)],
)
def test_hf_xet_takes_the_settings(session_settings, spare, files, connections, buffer):
    limit_xet(spare, GB)
    settings = session_settings()
    assert settings["data.max_concurrent_file_ingestion"] == files
    assert settings["client.ac_max_upload_concurrency"] == connections
    assert settings["client.ac_initial_upload_concurrency"] <= connections
    assert settings["reconstruction.download_buffer_size"] == buffer
    assert settings["reconstruction.download_buffer_limit"] == buffer
    assert settings["reconstruction.download_buffer_perfile_size"] == 0
    assert settings["shard.chunk_index_table_max_size"] == spare // 1000


@pytest.mark.parametrize(("before", "is_disabled"), [(None, True), (4 * GB, True), (2 * GB, False), (GB, False)])
def test_a_session_that_was_started_with_more_memory_is_not_used(session_settings, before, is_disabled):
    limit_xet(before, GB)
    session_settings()
    limit_xet(2 * GB, GB)
    assert constants.HF_HUB_DISABLE_XET is is_disabled


def test_a_shard_that_needs_a_session_with_more_memory_gets_a_warning(session_settings, caplog):
    session_settings()
    limit_xet(2 * GB, 60 * GB)
    assert not constants.HF_HUB_DISABLE_XET
    assert "new process" in caplog.text


def test_a_real_session_is_noticed():
    script = (
        "from huggingface_hub import HfApi, constants; from huggingface_hub.utils import _xet; "
        "from hubquant.checkpoints.xet import limit_xet; "
        "limit_xet(4 * 10**9, 0); limit_xet(2 * 10**9, 0); print(constants.HF_HUB_DISABLE_XET); "
        "_xet.get_xet_session(); limit_xet(10**9, 0); print(constants.HF_HUB_DISABLE_XET)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr


def test_the_limit_overrides_the_high_performance_mode():
    script = (
        "from hubquant.checkpoints.xet import limit_xet; limit_xet(10**9, 0); "
        "import hf_xet; settings = hf_xet.XetConfig(); "
        "print(settings['data.max_concurrent_file_ingestion'], settings['reconstruction.download_buffer_limit'])"
    )
    environment = os.environ | {"HF_XET_HIGH_PERFORMANCE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["1", str(500 * MB)], done.stderr


def test_a_shard_that_only_xet_can_take_keeps_xet_and_gets_a_warning(session_settings, caplog):
    limit_xet(50 * MB, 60 * GB)
    assert not constants.HF_HUB_DISABLE_XET
    assert session_settings()["client.ac_max_upload_concurrency"] == 1
    assert "exceed --max-memory" in caplog.text


@pytest.mark.parametrize("spare", [50 * MB, GB])
def test_the_next_run_without_a_limit_has_the_users_settings_again(session_settings, monkeypatch, spare):
    monkeypatch.setenv("HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY", "33")
    before = dict(os.environ)
    limit_xet(spare, GB)
    limit_xet(None, GB)
    assert dict(os.environ) == before
    assert not constants.HF_HUB_DISABLE_XET
    assert session_settings()["client.ac_max_upload_concurrency"] == 33


def test_xet_stays_off_for_a_user_who_turned_it_off(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    for spare in (50 * MB, GB, None):
        limit_xet(spare, GB)
        assert constants.HF_HUB_DISABLE_XET


@pytest.mark.parametrize("route", ["/xorb-grants/", "/xorbs/", "/shards"])
def test_a_403_from_xet_is_tried_once_and_is_no_network_fault(hub, tiny, cli, route):
    hub.fail("POST", route, 403, times=99)
    outcome = cli("convert", tiny(), "--push")
    outcome.refused("Xet storage answered 403", "HF_HUB_DISABLE_XET=1", "hubquant push", status=1)
    assert len(requests_for(hub, route)) == 1
    assert "could not be reached" not in outcome.err
    assert ACCESS_TOKENS["write"] not in outcome.err


def test_a_refused_xet_token_gives_the_hubs_own_reason(hub, tiny, cli):
    hub.storage_is_full = True
    outcome = cli("convert", tiny(), "--push", "--private")
    outcome.refused("Private repository storage limit reached", "quota is used up")
    assert len(requests_for(hub, "/preupload/")) == 1


# hf_xet itself tries six times, but only once after a 401.
@pytest.mark.slow
@pytest.mark.parametrize(("status", "times"), [(503, 6), (429, 6), (None, 6), (401, 1)])
def test_a_passing_fault_of_an_upload_is_retried(hub, tiny, status, times):
    hub.fail("POST", "/xorbs/", status, times)
    output = hubquant.convert(tiny(), push=True, repo=REPO).output
    assert published_weights(hub) == weight_files(output)


@pytest.mark.slow
@pytest.mark.parametrize("status", [503, None, "cut"])
def test_a_passing_fault_of_a_download_is_retried(hub, stored_in_xet, status):
    if status == "cut":
        hub.cut("/xet/storage/", times=6)
    else:
        hub.fail("GET", "/xet/storage/", status, times=6)
    assert weight_files(hubquant.convert("me/source").output) == stored_in_xet


def test_a_refused_download_is_explained(hub, stored_in_xet):
    hub.fail("GET", "/reconstructions/", 403, times=99)
    with pytest.raises(HubquantError, match="Xet storage answered 403"):
        hubquant.convert("me/source")
    assert len(requests_for(hub, "/reconstructions/")) == 1


@pytest.mark.slow
def test_a_download_that_the_disk_refuses_gives_the_systems_own_error(hub, stored_in_xet):
    # A limit on the size of files stands in for a full disk. The small files fit, and the weights do not.
    script = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); "
        "runpy.run_module('hubquant', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "convert", "me/source", "--method", "rtn"], capture_output=True, text=True
    )
    assert f"error: {os.strerror(errno.EFBIG)}." in done.stderr
    assert len(requests_for(hub, "/xet/storage/")) == 1
