"""Without --public, a copy is never more open than its source."""

import json
import shutil
from pathlib import Path

import pytest

import hubquant

REPO = "me/model-4bit-mlx"
GATED = "---\nlicense: llama3\nextra_gated_prompt: Agree first.\n{}---\nA model.\n"
MODEL = '[[model]]\nsource = "org/model"\n'
WATCH = '[[watch]]\nauthor = "org"\n'
QUICK = {"samples": 2, "seq_len": 32}


@pytest.fixture
def source(hub, tiny):
    folder = tiny(name="model")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.add_repo("org/model", folder)
    hub.add_repo("team/model", folder)  # The token can still read this one when it is private.
    return folder


def mirror(entries=MODEL, **flags):
    Path("mirror.toml").write_text(f'namespace = "me"\n{entries}')
    return hubquant.mirror("mirror.toml", **flags).results


def test_a_card_that_cannot_be_read_stops_a_push_until_the_user_chooses(hub, source, cli):
    (source / "README.md").write_text(GATED.format("model_name: Llama 3: my tune\n"))
    outcome = cli("convert", source, "--push")
    outcome.refused("line 4", "--private or --public")
    assert "Quantizing" not in outcome.err
    output = hubquant.convert(source).output
    cli("push", output).refused("--private or --public")
    assert REPO not in hub.repos
    assert hubquant.push(output, private=True)[0].private


def test_a_gated_models_card_in_utf_16_keeps_the_copy_private_and_licensed(hub, source):
    (source / "README.md").write_text(GATED.format(""), encoding="utf-16")
    assert hubquant.convert(source, push=True).published[0].private
    assert b"license: llama3" in hub.files(REPO)["README.md"]


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"private": True}, {"gated": "manual"}])
@pytest.mark.parametrize("command", ["ladder", "push"])
def test_a_source_that_was_closed_after_the_conversion_is_published_privately(hub, source, change, command):
    options = {"preset": "4bit,6bit", "format": "mlx,gguf"}
    made = hubquant.convert("team/model", **options).conversions
    vars(hub.repos["team/model"]).update(change)
    if command == "ladder":
        assert all(each.reused for each in hubquant.convert("team/model", push=True, **options).conversions)
    else:
        for rung in made:
            hubquant.push(rung.output)
    assert [repo.private for name, repo in hub.repos.items() if name.startswith("me/")] == [True] * 3


def test_a_source_that_can_no_longer_be_found_is_published_privately(hub, source):
    output = hubquant.convert("org/model").output
    hub.repos["org/model"].private = True
    assert hubquant.push(output)[0].private


def test_a_hub_that_cannot_say_whether_the_source_is_open_gets_no_push(hub, source, cli):
    output = hubquant.convert("org/model").output
    hub.fail("GET", "/api/models/org/model$", 503, times=99)
    cli("push", output).refused("503", status=1)
    assert REPO not in hub.repos


def test_a_source_that_is_closed_during_the_conversion_is_published_privately(hub, source):
    class Closing(hubquant.Progress):
        def stage(self, *arguments):
            hub.repos["org/model"].gated = "manual"
            return super().stage(*arguments)

    assert hubquant.convert("org/model", push=True, progress=Closing()).published[0].private
    assert hub.repos[REPO].private


def test_a_published_ladder_of_a_source_that_was_closed_is_not_called_fine(hub, source, cli):
    flags = ("--preset", "4bit,", "--push", "--max-disk", "1GB")
    assert cli("convert", "team/model", *flags).status == 0
    hub.repos["team/model"].private = True
    cli("convert", "team/model", *flags).refused("private or gated", "is public")
    assert cli("convert", "team/model", *flags, "--private", "--json").json["conversions"][0]["reused"]
    assert hub.repos[REPO].private


def test_a_gated_repo_may_hold_a_gated_source_but_not_a_private_one(hub, source, cli):
    hub.repos["team/model"].gated = "manual"
    output = hubquant.convert("team/model", push=True, private=False).output
    hub.repos[REPO].gated = "manual"
    assert not hubquant.push(output)[0].private
    hub.repos["team/model"].private = True
    cli("push", output).refused("private or gated")


def test_a_download_that_names_its_gated_repo_as_its_base_is_published_privately(hub, source):
    hub.repos["org/model"].gated = "manual"
    assert hubquant.convert(source, base_model="org/model", push=True).published[0].private


def test_making_a_model_private_makes_its_earlier_drafter_private(hub, tiny):
    source = tiny("qwen3_5", name="model")
    hubquant.convert(source, push=True)
    hubquant.convert(source, push=True, drop=["mtp"], private=True)
    assert hub.repos[f"{REPO}-mtp"].private


def test_an_earlier_drafter_is_made_private_when_its_source_is(hub, tiny):
    hub.add_repo("team/model", tiny("qwen3_5"))
    hubquant.convert("team/model", push=True)
    hub.repos["team/model"].private = hub.repos[REPO].private = True
    hubquant.convert("team/model", push=True, drop=["mtp"])
    assert hub.repos[f"{REPO}-mtp"].private


def test_a_credential_in_an_edited_file_stops_a_push(hub, source, cli):
    output = hubquant.convert(source).output
    settings = json.loads((output / "tokenizer_config.json").read_text())
    (output / "tokenizer_config.json").write_text(json.dumps(settings | {"token": "hf_" + "a1B2" * 9}))
    cli("push", output).refused("tokenizer_config.json holds a credential")
    assert REPO not in hub.repos


@pytest.mark.slow
@pytest.mark.parametrize(
    ("author", "change"),
    [("org", {"gated": "manual"}), ("org", {"gated": "manual", "granted": False}), ("team", {"private": True})],
)
@pytest.mark.parametrize("entry", [MODEL, WATCH])
def test_a_mirror_makes_the_copies_of_a_closed_source_private(hub, tiny, author, change, entry):
    (folder := tiny("qwen3_5")).joinpath("LICENSE").write_text("Free.")
    hub.add_repo(f"{author}/model", folder)
    entry = entry.replace("org", author)
    mirror(entry)
    vars(hub.repos[f"{author}/model"]).update(change)
    assert "would be made private" in mirror(entry, dry_run=True)[0].reason
    assert not hub.repos[REPO].private
    (result,) = mirror(entry)
    assert f"{REPO} and {REPO}-mtp" in result.reason
    assert (hub.repos[REPO].private, hub.repos[f"{REPO}-mtp"].private) == (True, True)
    assert "made private" not in mirror(entry)[0].reason


def test_a_mirror_closes_the_copy_of_a_gated_source_that_it_could_no_longer_convert(hub, source):
    mirror()
    hub.add_repo("org/model", {"README.md": b"Withdrawn."}, gated=True)
    mirror()
    assert hub.repos[REPO].private


@pytest.mark.parametrize("entry", [MODEL, WATCH])
def test_a_mirror_names_the_public_copy_of_a_source_that_cannot_be_found(hub, source, entry):
    mirror(entry)
    hubquant.convert(shutil.copytree(source, "other"), push=True)  # A repo of a like name, which no mirror made.
    hub.repos["org/model"].private = True
    (result,) = mirror(entry)
    assert (result.repo, result.status) == (REPO, "orphaned" if entry == MODEL else "failed")  # The listing is empty.
    assert "is still public" in result.reason
    assert not hub.repos[REPO].private


@pytest.mark.parametrize("fault", ["token", "server"])
def test_a_refused_token_or_a_failing_hub_changes_no_copy(hub, source, monkeypatch, fault):
    mirror()
    if fault == "token":
        monkeypatch.setenv("HF_TOKEN", "hf_expired")
    else:
        hub.fail("GET", "/api/models/org/model", 503, times=99)
    hub.log.clear()
    results = mirror()
    failed = {"org/model", "me/*"} if fault == "token" else {"org/model"}  # A refused token fails the listing too.
    assert {result.source: result.status for result in results} == dict.fromkeys(failed, "failed")
    assert not any("still public" in result.reason for result in results)
    assert {method for method, path, _ in hub.log if "hubquant-mirror-state" not in path} == {"GET"}


def test_a_mirror_leaves_a_repo_open_that_it_did_not_make(hub, source):
    hubquant.convert("org/model", push=True)
    hub.repos["org/model"].gated = "manual"
    mirror()
    assert not hub.repos[REPO].private


def test_a_push_leaves_out_the_gguf_file_that_was_held_back(hub, source, cli):
    limit = hubquant.convert(source, output="probe", format="gguf", preset="Q5_0", eval=True, **QUICK).evaluation.kl
    ladder = hubquant.convert(source, format="gguf", preset="Q8_0,Q4_0", max_kl=limit, **QUICK)
    assert [failure.preset for failure in ladder.failures] == ["Q4_0"]
    hubquant.evaluate("model-GGUF/model-Q4_0.gguf", source=source, samples=3, seq_len=32)
    assert "model-Q4_0.gguf measured over --max-kl" in cli("push", "model-GGUF", "--force").err
    files = hub.files("me/model-GGUF")
    assert [file for file in files if file.endswith(".gguf")] == ["model-Q8_0.gguf"]
    assert b"Q4_0" not in files["README.md"]

    outcome = cli("push", "model-GGUF/model-Q4_0.gguf", "--private", "--repo", "team/secret")
    outcome.refused("measured over --max-kl", status=1)
    assert cli(*outcome.err.partition("run: hubquant")[2].split()).status == 0
    assert ("model-Q4_0.gguf" in hub.files("team/secret"), hub.repos["team/secret"].private) == (True, True)


def test_a_folder_that_was_held_back_is_pushed_only_once_a_limit_lets_it_pass(hub, source, cli):
    with pytest.raises(hubquant.HubquantError, match="not published"):
        hubquant.convert(source, preset="4bit", max_kl=1e-9, **QUICK)
    cli("push", "model-4bit-mlx").refused("measured over --max-kl 1e-09", status=1)
    assert hubquant.convert(source, preset="4bit,", max_kl=100, **QUICK).conversions[0].reused
    assert cli("push", "model-4bit-mlx").status == 0


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_a_ladder_sees_that_its_local_source_has_got_a_gate(hub, source, format):
    hubquant.convert(source, preset="4bit,6bit", format=format)
    (source / "README.md").write_text("---\nlicense: mit\nextra_gated_prompt: Agree first.\n---\n")
    (rung,) = hubquant.convert(source, preset="4bit,", format=format, push=True).conversions
    assert (rung.reused, rung.published[0].private) == (True, True)
    if format == "gguf":
        assert hubquant.push("model-GGUF/model-6bit.gguf", repo="other")[0].private


def test_a_mirror_closes_the_repo_in_which_an_unfinished_copys_shards_wait(hub, source):
    hub.add_repo(REPO, {})
    hub.repos[REPO].branches["hubquant-partial"] = list(hub.repos[REPO].commits)
    hub.repos["org/model"].gated = "manual"
    assert "was made private" in mirror()[0].reason
    assert hub.repos[REPO].private


@pytest.mark.parametrize(
    ("default", "flags", "private"),
    [(["team"], [], True), ([], [], False), (["team"], ["--public"], False), ([], ["--private"], True)],
)
def test_without_a_flag_the_hub_decides_who_sees_a_new_repo(hub, tiny, cli, default, flags, private):
    hub.private_by_default = default
    result = cli("convert", tiny("qwen3_5"), "--push", "--repo", "team/x", "--json", *flags).json
    assert [each["private"] for each in result["published"]] == [private, private]
    assert [repo.private for repo in hub.repos.values()] == [private, private]
