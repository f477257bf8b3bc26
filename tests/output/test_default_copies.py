"""Finished copies under the defaults: what satisfies `auto`, what is protected from it, and what a push measures."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import hubquant
from hubquant.errors import InputError, TooLossy
from hubquant.pipeline.evaluator import Evaluator
from support.calibrating import prose
from support.outputs import edit_json, read_json, weight_files
from support.tiny import edit_config

pytestmark = [pytest.mark.defaults, pytest.mark.slow]

SHORT = {"samples": 2, "seq_len": 32}
FOLDER, REPO = Path("tiny-4bit-mlx"), "me/tiny-4bit-mlx"


@pytest.fixture
def source(tiny):
    return tiny(num_hidden_layers=1)


@pytest.fixture
def ruined(monkeypatch):
    """Every copy measures a KL divergence of 2.5."""
    finish = Evaluator.finish
    monkeypatch.setattr(Evaluator, "finish", lambda *given: replace(finish(*given), kl=2.5))


def rung(source, **options):
    return hubquant.convert(source, **{"preset": "4bit,", **options}).conversions[0]


def figures(hub, repo=REPO):
    return json.loads(hub.files(repo)["hubquant.json"])["measurements"].get("evaluation")


def test_rungs_of_any_method_satisfy_auto_without_torch(source, hub):
    rung(source, preset="3bit,", method="gptq", measure=True, push=True, **SHORT)
    rung(source, push=True)
    rung(source, preset="5bit,", method="rtn", push=True, eval=False)
    shutil.rmtree(FOLDER)
    commits = [len(repo.commits) for repo in hub.repos.values()]
    script = f"""
import sys, hubquant
kept = hubquant.convert({str(source)!r}, preset="3bit,4bit,5bit", push=True).conversions
print([(each.reused, each.plan.method) for each in kept], "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[(True, 'gptq'), (True, 'imatrix'), (True, 'rtn')] False\n", done.stderr
    assert figures(hub, "me/tiny-5bit-mlx") is None
    # Only the table of sizes has changed.
    assert all(len(repo.commits) <= count + 1 for repo, count in zip(hub.repos.values(), commits, strict=True))


@pytest.mark.parametrize(("preset", "method"), [("3bit", "gptq"), ("4bit", "imatrix"), ("8bit", "rtn")])
def test_the_cards_command_names_the_method_and_gives_the_same_bytes(source, cli, preset, method):
    made = hubquant.convert(source, preset=preset).output
    card, settings = (made / "README.md").read_text(), read_json(made / "hubquant.json")["settings"]
    assert (settings["method"], settings["asked_method"]) == (method, "auto")
    assert "| Loss against the original | Not measured |" in card
    (command,) = (line for line in card.splitlines() if line.startswith("hubquant convert"))
    assert f"--method {method}" in command
    words = shlex.split(command.replace("path/to/tiny", str(source)))[1:]
    assert cli(*words, "-o", "again").status == 0
    assert weight_files("again") == weight_files(made)
    sizes = {key: settings[key] for key in SHORT if key in settings}
    assert rung(source, preset=f"{preset},", method=method, **sizes).reused


@pytest.mark.parametrize("options", [{}, {"method": "rtn"}, {"method": "gptq", **SHORT}])
def test_a_new_template_or_end_token_only_refreshes_a_copy_and_keeps_its_method(source, options):
    folder = rung(source, format="gptq", **options).output
    weights, manifest, config = (
        weight_files(folder),
        read_json(folder / "hubquant.json"),
        read_json(folder / "config.json"),
    )
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    edit_config(source, lambda config: config.update(eos_token_id=7))
    assert rung(source, format="gptq").reused
    assert weight_files(folder) == weights
    assert read_json(folder / "config.json") == config | {"eos_token_id": 7}
    refreshed = read_json(folder / "hubquant.json")
    assert (refreshed["settings"], refreshed["plan"]) == (manifest["settings"], manifest["plan"])
    assert f"--method {manifest['settings']['method']}" in (folder / "README.md").read_text()
    assert (folder / "chat_template.jinja").is_file()


def test_what_is_given_beside_auto_is_honoured_once(source):
    Path("text.txt").write_text(prose(0))
    rung(source, method="rtn")
    assert rung(source, **SHORT).reused
    for options in ({"calibration": "text.txt", **SHORT}, {"measure": True, "samples": 3, "seq_len": 32}):
        assert [rung(source, **options).reused for _ in range(2)] == [False, True]
    assert rung(source, samples=4).reused  # The calibration was asked for, and a size alone does not replace it.


def test_another_size_of_text_outdates_a_default_copy_once(source):
    rung(source)
    assert [rung(source, samples=3, seq_len=10**6).reused for _ in range(2)] == [False, True]


def test_what_the_defaults_made_gets_no_backup_and_no_refusal(source, hub):
    for options in ({}, {}, {"samples": 3}, {"method": "rtn", "eval": False}):
        hubquant.convert(source, push=True, **options)
    assert hub.repos[REPO].tags == {}
    assert sorted(path.name for path in Path().glob("tiny-*")) == [FOLDER.name]
    assert not list(FOLDER.glob("replaced*"))


@pytest.mark.parametrize("options", [{"method": "imatrix"}, {"measure": True}])
def test_a_calibration_that_was_asked_for_is_protected_from_auto(source, hub, options):
    weights = weight_files(hubquant.convert(source, push=True, **options, **SHORT).output)
    with pytest.raises(InputError, match="the default method would replace it"):
        hubquant.convert(source, push=True)
    hubquant.convert(source)
    assert weight_files(f"{FOLDER}.old") == weights
    with pytest.raises(InputError, match="the default method would replace it"):
        hubquant.push(FOLDER)
    hubquant.push(FOLDER, force=True)
    assert len(hub.repos[REPO].tags) == 1


def test_the_defaults_figures_do_not_displace_a_full_evaluation_of_the_same_weights(source, hub):
    hubquant.convert(source, method="rtn", push=True, eval=True, **SHORT)
    hubquant.convert(source, method="rtn", push=True, output="other")
    assert (figures(hub)["windows"], hub.repos[REPO].tags) == (2, {})


def test_a_ladder_that_is_pushed_later_gets_figures_on_every_card_and_in_the_table(source, hub):
    hubquant.convert(source, preset="4bit,8bit")
    ladder = hubquant.convert(source, preset="4bit,8bit", push=True)
    assert [each.reused for each in ladder.conversions] == [True, True]
    for each in ladder.conversions:
        card = hub.files(each.published[0].repo)["README.md"].decode()
        assert "the short check" in card
        assert "†" not in card
        assert all(f"{other.evaluation.kl:.4f} ±" in card for other in ladder.conversions)


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen3_5", "mlx"), ("llama", "gguf"), ("mixtral", "gptq"), ("llama", "compressed-tensors")]
)
def test_a_push_measures_a_folder_as_its_conversion_would_have(tiny, hub, kind, format):
    hub.add_repo("org/tiny", tiny(kind))
    measured = hubquant.convert("org/tiny", format=format, output="first", push=True, repo="first").evaluation
    published = hubquant.push(hubquant.convert("org/tiny", format=format).output)[-1]
    assert figures(hub, published.repo)["is_default"]
    assert figures(hub, published.repo)["kl"] == pytest.approx(measured.kl, rel=1e-3)


def test_a_push_without_the_source_says_why_it_does_not_measure(source, hub, cli, monkeypatch):
    hubquant.convert(source, method="rtn")
    assert cli("push", FOLDER).err.count("is not measured") == 1
    assert figures(hub) is None
    assert "is not measured" not in cli("push", FOLDER).err  # It is published by now.
    cli("push", FOLDER, "--max-kl", 1).refused("--source")
    assert cli("push", FOLDER, "--repo", "other", "--source", source).status == 0
    assert figures(hub, "me/other")

    hub.add_repo("org/large", source)
    folder = hubquant.convert("org/large", method="rtn", stream=True).output
    monkeypatch.setattr(sys.modules["hubquant.pipeline.commands.push"], "_MOST_UNASKED_BYTES", 1000)
    hub.sent.clear()
    assert "give --source org/large" in cli("push", folder).err
    read = sum(size for path, size in hub.sent.items() if path.endswith(".safetensors"))
    assert 0 < read < (source / "model.safetensors").stat().st_size / 2
    assert "of org/large from the Hub" in cli("push", folder, "--repo", "asked", "--source", "org/large").err
    assert figures(hub, "me/asked")


def test_a_push_is_not_stopped_by_a_model_that_fails_or_a_source_that_is_gone(source, hub, cli, monkeypatch):
    hub.add_repo("org/tiny", source)
    hubquant.convert("org/tiny", method="rtn")
    monkeypatch.setattr(Evaluator, "finish", lambda *_: 1 / 0)
    outcome = cli("push", FOLDER)
    assert (outcome.status, outcome.err.count("is not measured")) == (0, 1)
    del hub.repos["org/tiny"]
    outcome = cli("push", FOLDER, "--repo", "other")
    assert (outcome.status, outcome.err.count("is not measured")) == (0, 1)


def test_a_push_refuses_another_source_than_the_folders(source, tiny, hub, cli):
    hubquant.convert(source, method="rtn")
    cli("push", FOLDER, "--source", tiny(name="other", num_hidden_layers=1, seed=1)).refused("another model", status=1)
    cli("push", FOLDER, "--no-eval", "--max-kl", 1).refused("Leave one out")
    assert not hub.repos


@pytest.mark.parametrize("is_measured", [False, True])
@pytest.mark.parametrize("remedy", ["printed", "--no-eval"])
def test_a_ruined_folder_is_held_back_and_the_remedies_work(source, hub, cli, ruined, is_measured, remedy):
    hubquant.convert(source, method="rtn", eval=is_measured, **(SHORT if is_measured else {}))
    for flags in (["--source", source], ["--force"], *([["--max-kl", 2.4], []] if remedy == "printed" else [])):
        outcome = cli("push", FOLDER, *flags)
        outcome.refused("2.5000", "not published", "--method best", status=1)
    assert not hub.repos
    words = outcome.err.partition("run: hubquant")[2].split() if remedy == "printed" else ["push", FOLDER, remedy]
    assert cli(*words).status == 0
    assert "held_back_by" not in json.loads(hub.files(REPO)["hubquant.json"])
    assert b"badly damaged" in hub.files(REPO)["README.md"]
    assert cli("push", FOLDER).status == 0  # The default does not judge what is published.


def test_a_push_measures_each_gguf_file_and_leaves_out_only_the_ruined_one(source, hub, cli, monkeypatch):
    hubquant.convert(source, format="gguf", preset="Q4_0,Q8_0", method="rtn")
    finish, kls = Evaluator.finish, iter([0.1, 2.5])
    monkeypatch.setattr(Evaluator, "finish", lambda *given: replace(finish(*given), kl=next(kls)))
    outcome = cli("push", "tiny-GGUF", "--source", source)
    assert (outcome.status, outcome.err.count("not published")) == (0, 1)
    assert [file for file in hub.files("me/tiny-GGUF") if file.endswith(".gguf")] == ["tiny-Q8_0.gguf"]
    assert cli(*outcome.err.partition("run: hubquant")[2].splitlines()[0].split()).status == 0
    assert all(kl in hub.files("me/tiny-GGUF")["README.md"] for kl in (b"0.1000 ", b"2.5000 "))


def test_no_eval_does_not_lift_a_limit_that_the_user_has_set(source, hub):
    with pytest.raises(TooLossy):
        hubquant.convert(source, preset="4bit", method="rtn", max_kl=1e-9, **SHORT)
    with pytest.raises(TooLossy, match="--max-kl 1e-09"):
        hubquant.push(FOLDER, eval=False)


@pytest.mark.parametrize("remedy", [{"eval": False}, {"max_kl": 3, **SHORT}])
def test_a_ruined_rung_is_held_back_until_the_ladder_allows_it(source, hub, ruined, remedy):
    rung(source, method="rtn")
    for _ in range(2):
        (failure,) = hubquant.convert(source, preset="4bit,", push=True).failures
        assert "2.5000" in failure.error
    assert not hub.repos
    assert rung(source, push=True, **remedy).reused
    assert rung(source, push=True).published
    shutil.rmtree(FOLDER)
    assert rung(source, push=True).published


def test_a_copy_whose_methods_plugin_is_missing_is_still_kept_and_refreshed(source):
    rung(source, method="imatrix", **SHORT)
    edit_json(FOLDER / "hubquant.json", lambda each: each["settings"].update(method="descent", method_package="gone"))
    (source / "NOTICE").write_text("New.")
    assert rung(source).plan.method == "descent"
    assert (FOLDER / "NOTICE").is_file()
