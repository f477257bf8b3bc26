"""What every function of the Python API does: warnings, tokens, numpy's values, reprs, and leaving no trace."""

import logging
import os
import pickle
import random
import re
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import close_session, get_session

import hubquant
from support.hub import READ_TOKEN, WRITE_TOKEN
from support.outputs import weight_files
from support.paths import ROOT

QUICK = {"samples": 2, "seq_len": 16}
MIRROR = {"namespace": "me", "model": [{"source": "me/source", "presets": ["3bit"], "allow": ["private"]}]}


@pytest.fixture
def source(tiny):
    folder = tiny(shards=2, max_position_embeddings=32)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nA model.\n")
    return folder


def logged(caplog):
    return [record.message for record in caplog.records if (record.name, record.levelname) == ("hubquant", "WARNING")]


def with_text(notes, text):
    return [note for note in notes if text in note]


# Warnings.


def test_a_push_has_the_warnings_of_the_command_line(hub, source, cli, caplog):
    folder = hubquant.convert(source, base_model="org/model").output
    (folder / "mine.gguf").write_text("Mine.")
    printed = re.findall("^warning: (.*)", cli("push", folder, "--repo", "one").err, re.MULTILINE)
    caplog.clear()
    pushed = hubquant.push(folder, repo="two")
    assert with_text(printed, "leaves out")
    assert pushed.notes == logged(caplog) == printed
    assert pushed == [pushed[-1]]
    assert pickle.loads(pickle.dumps(pushed)).notes == printed
    assert cli("push", folder, "--repo", "one", "--json").json["notes"] == printed


def test_a_conversion_has_the_warnings_of_its_plan_and_of_its_run(hub, source, caplog):
    hubquant.convert(source, push=True, repo="copy")
    caplog.clear()
    result = hubquant.convert(source, push=True, repo="copy", group_size=32, iters=3)
    assert len(with_text(result.notes, "other settings")) >= 1
    assert len(with_text(result.notes, "--iters has no effect")) == 1
    assert result.notes == logged(caplog) == result.to_dict()["notes"]


def test_a_ladder_gives_a_note_of_all_rungs_once(source, caplog):
    for function in (hubquant.plan, hubquant.convert):
        caplog.clear()
        result = function(source, preset=["4bit", "8bit"], iters=3)
        assert len(with_text(result.notes, "--iters has no effect")) == 1
        assert result.notes == logged(caplog)
    assert with_text(result.conversions[0].notes, "--iters has no effect")


def test_a_wait_for_the_hub_is_a_note_although_another_thread_waits(hub, source, monkeypatch):
    folder = hubquant.convert(source).output
    monkeypatch.setattr("hubquant.checkpoints.hub_calls._rate_limit_wait", lambda *_: 0.01)
    hub.fail("POST", "/commit/", 429)
    assert with_text(hubquant.push(folder).notes, "request limit")


def test_a_warning_is_logged_although_the_call_fails(source, caplog):
    with pytest.raises(hubquant.InputError):
        hubquant.convert(source, stream=True, preset="nothing")
    assert with_text(logged(caplog), "--stream has no effect")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_command_line_shows_a_warning_once(source, cli, flags, caplog):
    (source / "Acme_License.txt").write_text("Private.")  # This warning comes during the run.
    notes = hubquant.plan(source, iters=3).notes
    caplog.clear()
    outcome = cli("plan", source, "--iters", 3, *flags)
    shown = outcome.err + ("" if flags else outcome.out)
    assert len(notes) >= 2
    assert [shown.count(note) for note in notes] == [1] * len(notes)
    assert logged(caplog) == []


@pytest.mark.parametrize(("progress", "times"), [(None, 1), (False, 1), (True, 1), (hubquant.Progress(), 0)])
def test_without_a_handler_a_warning_is_printed_once(source, capsys, monkeypatch, progress, times):
    monkeypatch.setattr(logging.getLogger("hubquant"), "propagate", False)  # pytest's handlers are on the root.
    hubquant.plan(source, iters=3, progress=progress)
    hubquant.convert(source, stream=True, progress=progress)
    out, err = capsys.readouterr()
    assert (out, err.count("--iters has no"), err.count("--stream has no")) == ("", times, times)
    assert ("Quantizing" in err) == (progress is True)


@pytest.mark.parametrize("progress", ["yes", hubquant.Progress, print])
def test_a_wrong_progress_is_refused(source, progress):
    with pytest.raises(hubquant.InputError, match="`progress` must be True or"):
        hubquant.plan(source, progress=progress)


# Tokens.


@pytest.mark.slow
def test_every_function_sends_only_the_token_that_it_is_given(hub, source, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", "hf_someone_else")  # The hub refuses every request that has this one.
    caplog.set_level(logging.INFO, "hubquant")
    hub.add_repo("me/source", source, private=True)
    given = {"token": WRITE_TOKEN}
    results = [
        hubquant.plan("me/source", **given),
        hubquant.convert("me/source", stream=True, max_disk="1GB", push=True, repo="relayed", output="r", **given),
        hubquant.convert("me/source", preset=["4bit", "8bit"], push=True, **given),
        hubquant.push("source-4bit-mlx", repo="again", **given),
        hubquant.verify("me/again", **given),
        hubquant.evaluate("me/again", **QUICK, **given),
        hubquant.compare(["me/relayed"], **QUICK, **given),
        hubquant.mirror(MIRROR | {"max_models": np.int64(1)}, **given),
    ]
    assert results[2].collections
    assert results[-1].counts == {"converted": 1}
    assert os.environ["HF_TOKEN"] == "hf_someone_else"
    with pytest.raises(hubquant.InputError, match="me/source"):
        hubquant.plan("me/source")
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    published = b"".join(data for repo in hub.repos for data in hub.files(repo).values())
    assert WRITE_TOKEN.encode() not in written + published + pickle.dumps(results) + caplog.text.encode()
    for result in results:
        assert len(repr(result)) < 160
        assert cells_of(result)


def test_only_one_module_makes_the_hubs_client():
    """Any other `HfApi()` would send the user's saved token in place of the call's."""
    pattern = re.compile(r"(?<![.\w])(HfApi|build_hf_headers|hf_hub_download|snapshot_download|get_token)[(,]\S")
    users = [path.name for path in (ROOT / "hubquant").rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["hub_calls.py"]


def test_two_threads_keep_their_own_tokens(hub, source, monkeypatch):
    from support import hub as hub_module

    tokens = {"me/one": WRITE_TOKEN, "me/two": READ_TOKEN, "me/open": False}
    for repo, token in tokens.items():
        hub.add_repo(repo, source, private=bool(token))
    seen, dispatch, all_started = set(), hub_module.dispatch_with_xet, Barrier(3, timeout=30)

    def record(hub, method, path, request):
        seen.add((re.search(r"me/\w+", path)[0], request.token or False))
        return dispatch(hub, method, path, request)

    monkeypatch.setattr(hub_module, "dispatch_with_xet", record)
    hub.before = lambda _, path: "/tree/" in path and all_started.wait()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda repo: hubquant.convert(repo, token=tokens[repo], stream=True), tokens))
    assert seen == set(tokens.items())
    assert [result.plan.source.repo for result in results] == list(tokens)


@pytest.mark.parametrize("token", ["", " ", "“plain_secret”", b"plain_secret", 1])
def test_a_token_that_cannot_be_sent_is_refused_and_not_quoted(source, token):
    with pytest.raises(hubquant.InputError, match="`token`") as refusal:
        hubquant.plan(source, token=token)
    assert "secret" not in str(refusal.value)


def test_a_token_is_hidden_in_an_error_that_would_quote_it():
    with pytest.raises(hubquant.InputError, match=r"\*\*\* does not exist"):
        hubquant.plan("./an_odd_token", token="an_odd_token\n")


def test_no_token_means_no_push(hub, source):
    with pytest.raises(hubquant.InputError, match="needs a token"):
        hubquant.convert(source, push=True, token=False)
    assert not hub.repos


# Values and results.


def test_numpy_values_count_as_pythons(source):
    plain = {"group_size": 32, "threads": 1, "set": {"*.down_proj": 6}, "shard_size": 10**5, "size": 700_000}
    numpys = {
        "group_size": np.int64(32),
        "threads": np.uint8(1),
        "set": {np.str_("*.down_proj"): np.int32(6)},
        "shard_size": np.array(10**5),
        "size": np.float32(7e5),
    }
    first, second = (hubquant.convert(source, output=name, **kw).output for name, kw in (("a", plain), ("b", numpys)))
    assert weight_files(first) == weight_files(second)
    assert (first / "hubquant.json").read_text() == (second / "hubquant.json").read_text()
    assert [plan.label for plan in hubquant.plan(source, preset=np.array(["3bit", "4bit"])).plans] == ["3bit", "4bit"]


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append((self.tags[-1], text))


def cells_of(result):
    return [text for tag, text in Page(result).texts if tag == "td"]


def test_a_plan_has_a_short_repr_and_a_table(source):
    plan = hubquant.plan(source)
    assert re.fullmatch(r"<PlanReport tiny-4bit-mlx: 4\.00 bpw, [\d.]+ kB, rtn(, \d notes?)?>", repr(plan))
    assert {"4bit", "mlx", *(row.role for row in plan.artifacts[0].roles)} <= set(cells_of(plan))
    assert repr(hubquant.plan(source, preset="3bit,4bit")).startswith("<LadderPlan 3bit in mlx, 4bit in mlx")


def test_users_text_stays_text_in_a_notebook(source):
    text = "<img src=x onerror=alert(1)>&amp;"
    conversion = replace(hubquant.convert(source, output=text), notes=[text])
    copies = [hubquant.Mirrored("org/a", "me/a", "up-to-date")] * 1000 + [hubquant.Mirrored(text, text, "failed", text)]
    for result in (conversion, hubquant.MirrorReport(copies, False, 1.0)):
        assert "img" not in Page(result).tags
        assert text in cells_of(result)
        assert len(cells_of(result)) < 500
    assert ("li", text) in Page(conversion).texts


# The process.


def process_state():
    import torch
    import transformers

    progress_bar_states = sys.modules["huggingface_hub.utils.tqdm"].progress_bar_states
    return {
        "threads": (torch.get_num_threads(), ThreadPoolExecutor(1).submit(torch.get_num_threads).result()),
        "log level": transformers.logging.get_verbosity(),
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "streams": (sys.stdout, sys.stderr),
        "client": (get_session().timeout, len(get_session().event_hooks["response"]), constants.HF_HUB_DISABLE_XET),
        "bars": dict(progress_bar_states),
    }


@pytest.fixture
def users_settings(source, monkeypatch):
    """Settings that differ from hubquant's, after the imports that a calibration brings."""
    import torch
    import transformers

    hubquant.convert(source, output="first", method="imatrix", **QUICK)
    threads, level = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(3)
    transformers.logging.set_verbosity_info()
    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    bars = sys.modules["huggingface_hub.utils.tqdm"]
    monkeypatch.setattr(bars, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setitem(bars.progress_bar_states, "mine", False)
    close_session()
    yield
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(level)


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_a_call_leaves_the_process_as_it_found_it(hub, source, users_settings, monkeypatch, error):
    class Watcher(hubquant.Progress):
        def stage(self, title, total, unit="bytes"):
            during.append(process_state())
            if error and unit == "layers":
                raise error
            return super().stage(title, total, unit)

    monkeypatch.setattr("hubquant.checkpoints.xet._has_session", lambda: True)  # So the limit turns Xet off.
    before, during = process_state(), []
    options = {"method": "gptq", "threads": 1, "max_memory": "8GB", "push": True, "progress": Watcher(), **QUICK}
    if error:
        with pytest.raises(error):
            hubquant.convert(source, **options)
    else:
        hubquant.convert(source, **options)
    assert all(during[-1][key] != before[key] for key in ("threads", "log level", "environment", "client"))
    assert process_state() == before


@pytest.mark.slow
def test_calls_that_overlap_leave_the_process_as_they_found_it(source, users_settings):
    both_running = Barrier(2, timeout=60)

    class Waiter(hubquant.Progress):
        def stage(self, title, total, unit="bytes"):
            if title == "Evaluating":
                both_running.wait()
            return super().stage(title, total, unit)

    folders = [hubquant.convert(source, output=name).output for name in "ab"]
    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda folder: hubquant.evaluate(folder, source=source, progress=Waiter(), **QUICK), folders))
    assert process_state() == before


@pytest.mark.slow
def test_the_example_publishes_the_smallest_size_that_is_good_enough(hub, source, monkeypatch, capsys):
    def run(limit):
        monkeypatch.setattr(sys, "argv", ["", "org/model", "--presets", "2bit,8bit", "--max-kl", limit, "--push"])
        runpy.run_path(str(ROOT / "examples" / "choose_a_size.py"))

    hub.add_repo("org/model", source)
    with pytest.raises(SystemExit, match="No size has"):
        run("0")
    coarse, fine = map(float, re.findall(r"KL ([\d.]+)", capsys.readouterr().out))
    run(str((coarse + fine) / 2))
    assert [(id, repo.private) for id, repo in hub.repos.items() if id != "org/model"] == [("me/model-8bit-mlx", True)]
