"""A source that is read from the Hub by range, and never stored."""

import os
import shutil
import threading
from collections import namedtuple
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.checkpoints.hub_calls import call
from hubquant.checkpoints.read_ahead import Span, merge_spans
from support.outputs import weight_files
from support.patches import replace_retry_sleep, set_read_ahead, set_retry_waits
from support.request_count import count_requests
from support.sampling import assert_reads_are_merged
from support.tiny_deepseek import write_deepseek

WEIGHTS = r"\.safetensors"


def stored():
    return [file for file in Path(os.environ["HF_HUB_CACHE"]).rglob("*") if file.is_file()]


@pytest.fixture
def local(hub, tiny):
    """Puts a tiny model on the Hub as org/model, and returns the weights that its local conversion gives."""
    source = tiny("qwen3_5_moe", shards=3)
    hub.add_repo("org/model", source)
    return weight_files(hubquant.convert(source, output="local").output)


def streamed(**options):
    return weight_files(hubquant.convert("org/model", stream=True, output="streamed", **options).output)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [40_000, 1 << 26])
@pytest.mark.parametrize("format", ["mlx", "auto-round"])
def test_streaming_gives_the_local_bytes_and_stores_nothing(hub, tiny, monkeypatch, batch, format):
    hub.add_repo("org/model", source := tiny("qwen3_5_moe", shards=3))
    set_read_ahead(monkeypatch, batch)
    assert streamed(format=format) == weight_files(hubquant.convert(source, format=format).output)
    assert stored() == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["3bit", "lossless"])
def test_scaled_sources_stream_too(hub, tmp_path, monkeypatch, preset):
    hub.add_repo("org/model", source := write_deepseek(tmp_path / "v41", "V4.1-Flash"))
    set_read_ahead(monkeypatch, 100_000)
    assert streamed(preset=preset) == weight_files(hubquant.convert(source, preset=preset).output)


def test_neighbouring_reads_are_merged_and_few_rows_are_sampled(hub, local):
    assert_reads_are_merged(hub, hubquant.convert("org/model", stream=True), files=3, row_bytes=512)


def test_a_source_is_downloaded_only_where_it_fits_and_a_cached_one_is_not_read_again(hub, local, monkeypatch):
    report = hubquant.plan("org/model")
    assert weight_files(hubquant.convert("org/model", max_disk=report.disk_bytes).output) == local
    assert stored() == []
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(report.disk_bytes))
        assert weight_files(hubquant.convert("org/model").output) == local
        assert stored() == []
    assert weight_files(hubquant.convert("org/model").output) == local
    assert stored()
    hub.log.clear()
    assert streamed() == local
    assert not [path for _, path, _ in hub.log if path.endswith(".safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 500, 503, None, "cut"])
def test_a_passing_fault_changes_nothing(hub, local, status):
    hub.cut(WEIGHTS, times=3) if status == "cut" else hub.fail("GET", WEIGHTS, status, times=3)
    assert streamed() == local


def after_the_headers(hub, action):
    class Midway(hubquant.Progress):
        def stage(self, *arguments):
            action()
            return super().stage(*arguments)

    return Midway()


def test_a_reply_that_is_cut_short_is_continued(hub, local):
    assert streamed(progress=after_the_headers(hub, lambda: (hub.log.clear(), hub.cut("00001-of", 2)))) == local
    spans = [span.removeprefix("bytes=").split("-") for _, path, span in hub.log if "00001-of" in path][:3]
    assert int(spans[0][0]) < int(spans[1][0]) < int(spans[2][0])
    assert spans[0][1] == spans[2][1]


def test_a_server_that_begins_to_ignore_ranges_yields_no_output(hub, local):
    with pytest.raises(hubquant.HubquantError, match="ignored a request for a range"):
        streamed(progress=after_the_headers(hub, lambda: setattr(hub, "ignore_ranges", True)))
    assert weight_files("streamed") == {}


def test_a_branch_that_moves_midway_changes_nothing(hub, local, tiny):
    other = tiny("qwen3_5_moe", name="other", shards=3, seed=1)
    assert streamed(progress=after_the_headers(hub, lambda: hub.add_repo("org/model", other))) == local


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_the_token_does_not_follow_a_redirect(hub, local, stream):
    hub.redirect = True
    assert weight_files(hubquant.convert("org/model", stream=stream).output) == local
    assert hub.elsewhere
    assert not any(os.environ["HF_TOKEN"] in str(dict(headers)) for headers in hub.elsewhere)


@pytest.mark.parametrize(
    ("headers", "waits"),
    [({"RateLimit": '"resolvers";r=0;t=200'}, [201, 202]), ({"Retry-After": "70"}, [71, 72]), ({}, [100, 200])],
)
def test_a_429_is_waited_out(monkeypatch, caplog, headers, waits):
    import httpx2

    request, slept = httpx2.Request("GET", "http://127.0.0.1/"), []
    replies = iter([httpx2.Response(status, headers=headers, request=request) for status in (429, 429, 200)])
    set_retry_waits(monkeypatch, 1, 2)
    replace_retry_sleep(monkeypatch, slept.append)
    assert call(lambda: next(replies).raise_for_status(), "org/model").status_code == 200
    assert slept == waits
    assert "request limit" in caplog.text


@pytest.mark.slow
def test_a_server_that_stops_answering_times_out(hub, local, monkeypatch):
    over, asked, answered = threading.Event(), [], []

    def stall_once(method, path):
        if "00001-of" in path:
            asked.append(path)
            if len(asked) == 1:
                answered.append(over.wait(120))

    hub.before = stall_once
    monkeypatch.setattr("hubquant.checkpoints.hub_calls.TIMEOUT", 2)
    set_retry_waits(monkeypatch, *[0] * 20)  # On a busy machine, other requests may time out too.
    assert hubquant.plan("org/model").modules
    assert (len(asked) > 1, answered) == (True, [])
    over.set()


SPANS = st.builds(
    lambda file, start, size: Span(file, start, start + size), st.sampled_from("ab"), *[st.integers(1, 1 << 23)] * 2
)


@given(st.lists(SPANS, max_size=30))
def test_merged_requests_cover_what_is_wanted_and_little_else(wanted):
    requests = merge_spans(wanted)
    assert all(any(r.file == s.file and r.start <= s.start and s.stop <= r.stop for r in requests) for s in wanted)
    assert sum(r.stop - r.start for r in requests) <= 1.125 * sum(s.stop - s.start for s in wanted) + (1 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Qwen3.5-122B-A10B", "DeepSeek-V4.1-Flash"])
def test_real_models_stream_within_a_free_accounts_request_limit(tmp_path, model):
    count = count_requests(tmp_path, model, "by layer and dtype", 45 * 10**9, preset="2.5bpw")
    assert count.busiest < 5000
    assert 0.95 < count.share_read < 1.05
