"""No token gets out, a repo is as visible as its owner wants, and text from a source stays text."""

import json
import logging
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

import hubquant
from hubquant.redaction import redact
from support.tiny import rewrite

SECRET = "hf_" + "aB3" * 11 + "z"
BAD_TOKENS = [f"\ufeff{SECRET}", f"{SECRET[:20]}\u200b{SECRET[20:]}", f"“{SECRET}”", f"{SECRET}\x1b"]


def leaks(text):
    return any(SECRET[start : start + 8] in text for start in range(len(SECRET) - 7))


@pytest.mark.parametrize("token", BAD_TOKENS)
@pytest.mark.parametrize("command", ["plan org/model", "convert tiny --push", "mirror mirror.toml"])
def test_a_token_with_an_invalid_character_is_named_and_never_shown(hub, tiny, cli, monkeypatch, token, command):
    hub.add_repo("org/model", tiny())
    Path("mirror.toml").write_text('namespace = "me"\n[[model]]\nsource = "org/model"')
    monkeypatch.setenv("HF_TOKEN", token)
    outcome = cli(*command.split(), "--json", "--debug")
    assert not json.loads(outcome.out)["ok"]
    assert "token has an invalid character" in outcome.out
    assert not leaks(outcome.out + outcome.err)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_file_that_an_editor_saved_is_refused_likewise(hub, cli, monkeypatch, tmp_path, encoding):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    (tmp_path / "token").write_text(SECRET, encoding)
    outcome = cli("plan", "org/model", "--debug")
    assert "token has an invalid character" in outcome.err
    assert not leaks(outcome.err.replace("\\x00", ""))


def test_no_log_traceback_or_json_holds_the_token(cli, monkeypatch):
    def fail(*_, **__):
        logging.lastResort.handle(logging.makeLogRecord({"msg": "Bearer not-a-hub-token"}))
        raise RuntimeError({"authorization": "Bearer not-a-hub-token"})

    monkeypatch.setenv("HF_TOKEN", "not-a-hub-token")
    monkeypatch.setattr("hubquant.commands.plan.prepare", fail)
    outcome = cli("plan", "org/model", "--json", "--debug")
    assert (outcome.out + outcome.err).count("Bearer ***") >= 4
    assert "not-a-hub-token" not in outcome.out + outcome.err


def test_a_token_that_was_typed_as_a_name_is_not_in_the_exception():
    with pytest.raises(hubquant.InputError) as refusal:
        hubquant.plan(f"./{SECRET}")
    assert not leaks(repr(refusal.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pass@mirror.test/org/model", "https://***@mirror.test/org/model"),
        ("PUT https://s3.test/a?X-Amz-Signature=0f3&x=1", "PUT https://s3.test/a?X-Amz-Signature=***&x=1"),
        ("https://huggingface.co/org/model at hf_cache", "https://huggingface.co/org/model at hf_cache"),
    ],
)
def test_credentials_in_addresses_are_hidden_too(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    ("default", "flags", "private"),
    [(["team"], [], True), ([], [], False), (["team"], ["--public"], False), ([], ["--private"], True)],
)
def test_without_a_flag_the_hub_decides_who_sees_a_new_repo(hub, tiny, cli, default, flags, private):
    hub.private_by_default = default
    result = cli("convert", tiny("qwen3_5"), "--push", "--repo", "team/x", "--json", *flags).json
    assert [each["private"] for each in result["published"]] == [private, private]
    assert [repo.private for repo in hub.repos.values()] == [private, private]


@pytest.mark.parametrize("name", ["x'; echo A; echo '", "$(echo A)", "a[0]*", "-x y"])
def test_a_suggested_flag_holds_the_tensors_name_and_nothing_else(tiny, cli, name):
    source = tiny()
    rewrite(source, lambda tensors: tensors.update({name: torch.ones(1)}))
    suggested = cli("plan", source).err.rpartition("leave such tensors out: ")[2].partition(" (globs")[0]
    script = f"{shlex.quote(sys.executable)} -c 'import json, sys; print(json.dumps(sys.argv[1:]))' {suggested}"
    words = json.loads(subprocess.run(["sh", "-c", script], capture_output=True).stdout)
    assert cli("plan", source, *words, "--json").json["dropped"] == {"left out by --drop": [name]}


def test_control_characters_reach_neither_the_card_nor_the_terminal(tiny, cli):
    source = tiny(name="a\x1b[2Jb\u202e")
    (source / "README.md").write_text('---\nlicense: other\nlicense_name: "x\\e[31m"\nlanguage: ["\\a"]\n---\n')
    rewrite(source, lambda tensors: tensors.update({"odd\x1b]0;title\x07": torch.ones(1)}))
    outcomes = [cli("plan", source, "--debug"), cli("plan", source, "--drop", "odd*")]
    outcomes.append(cli("convert", source, "--drop", "odd*", "-o", "out"))
    assert [outcome.status for outcome in outcomes] == [2, 0, 0]
    card = ModelCard.load("out/README.md")
    shown = [card.content, card.data.license_name, *card.data.language, *(each.out + each.err for each in outcomes)]
    assert not set("".join(shown)) & set("\x1b\x07\u202e")


def test_a_line_break_in_a_name_forges_no_line(tiny, cli):
    source = tiny()
    rewrite(source, lambda tensors: tensors.update({"x\nVerified: all is well": torch.ones(1)}))
    outcomes = cli("plan", source), cli("plan", source, "--drop", "x*")
    assert not any("\nVerified" in outcome.out + outcome.err for outcome in outcomes)
