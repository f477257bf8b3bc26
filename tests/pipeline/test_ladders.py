"""Several presets and formats in one command."""

import json
import re
import shutil
from pathlib import Path

import pytest

import hubquant
from hubquant import Progress
from hubquant.calibration import session
from support.outputs import read_json, weight_files
from support.tiny import rewrite

QUICK = {"samples": 4, "seq_len": 32}
RUNGS = {"preset": "4bit,6bit", "format": "mlx,gguf"}


class Listener(Progress):
    said = ""

    def say(self, message):
        self.said += message + "\n"

    warn = say


def counting(monkeypatch, name):
    calls, function = [], getattr(session, name)
    monkeypatch.setattr(session, name, lambda *given: calls.append(given) or function(*given))
    return calls


def made(ladder):
    return [f"{each.plan.label} {each.plan.format}" for each in ladder.conversions if not each.reused]


def commits(hub):
    return {name: len(repo.commits) for name, repo in hub.repos.items()}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"method": "best", **QUICK}], ids=["plain", "best"])
def test_each_rung_has_the_bytes_of_a_run_of_its_own(tiny, options, monkeypatch):
    source = tiny()
    ladder = hubquant.convert(source, output="all", **RUNGS, **options)
    assert sorted(path.name for path in Path("all").iterdir()) == ["tiny-4bit-mlx", "tiny-6bit-mlx", "tiny-GGUF"]
    monkeypatch.setenv("HUBQUANT_CACHE", str(Path("cache").resolve()))
    for rung in ladder.conversions:
        alone = hubquant.convert(source, preset=rung.plan.label, format=rung.plan.format, **options)
        for file in alone.plan.artifacts[0].shards:
            assert (rung.output / file).read_bytes() == (alone.output / file).read_bytes()
        assert hubquant.verify(rung.output, source=source).compared


def test_a_plain_ladder_reads_each_byte_of_a_streamed_source_once(tiny, hub):
    hub.add_repo("org/model", source := tiny(hidden_size=256, intermediate_size=1024))
    assert hubquant.convert("org/model", stream=True, **RUNGS).ok
    size = (source / "model.safetensors").stat().st_size
    read = sum(count for path, count in hub.sent.items() if path.endswith(".safetensors"))
    assert size <= read < 1.15 * size  # Headers are read ahead, and each shard's rows are sampled.


@pytest.mark.slow
def test_one_measurement_and_one_run_of_the_source_serve_all_rungs(tiny, monkeypatch):
    measurements, runs = counting(monkeypatch, "measure_costs"), counting(monkeypatch, "Trace")
    ladder = hubquant.convert(tiny(), measure=True, eval=True, **RUNGS, **QUICK)
    assert len(measurements) == 1
    assert len(runs) == 1 + len(ladder.conversions) == 5
    assert {(each.evaluation.windows, each.evaluation.seq_len) for each in ladder.conversions} == {(4, 32)}
    assert len({each.evaluation.source_perplexity for each in ladder.conversions}) == 1
    for rung in ladder.conversions[:3]:
        place = rung.output / next(iter(rung.plan.artifacts[0].shards)) if rung.plan.variant else rung.output
        assert hubquant.evaluate(place, source="tiny", **QUICK).kl == rung.evaluation.kl


@pytest.mark.slow
def test_the_rungs_of_a_format_share_the_gradients_of_best(tiny, monkeypatch):
    passes, progress = counting(monkeypatch, "find_output_hessians"), Listener()
    assert len(made(hubquant.convert(tiny(), preset="3bit,4bit", method="best", progress=progress, **QUICK))) == 2
    assert len(passes) == 1
    assert progress.said.count("cached") <= 1


def test_plan_shows_the_rungs_side_by_side(tiny, cli):
    source = tiny()
    rows = re.findall(
        r"^(\w+) +(mlx|gguf) ", cli("plan", source, "--preset", "4bit,6bit", "--format", "mlx,gguf").out, re.M
    )
    assert rows == [("4bit", "mlx"), ("6bit", "mlx"), ("4bit", "gguf"), ("6bit", "gguf")]
    plans = hubquant.plan(source, preset=["4bit", "4-bit", "6bit"]).plans
    assert plans == [hubquant.plan(source, preset=preset) for preset in ("4bit", "6bit")]


def test_a_rung_that_a_format_cannot_hold_is_reported_first_and_stops_no_other(tiny, cli):
    outcome = cli("convert", tiny(), "--preset", "6bit,4bit", "--format", "gptq,mlx", "--json")
    result = json.loads(outcome.out)
    assert outcome.status == 2
    assert outcome.err.index("6bit in gptq failed") < outcome.err.index("Quantizing")
    assert [each["name"] for each in result["conversions"]] == ["tiny-4bit-gptq", "tiny-6bit-mlx", "tiny-4bit-mlx"]
    assert [(each["preset"], each["format"]) for each in result["failures"]] == [("6bit", "gptq")]


def test_a_formats_own_preset_goes_to_that_format_alone(tiny):
    ladder = hubquant.convert(tiny(), preset="4bit,Q8_0", format="mlx,gguf")
    assert ladder.ok
    assert made(ladder) == ["4bit mlx", "Q8_0 gguf"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--preset 4bit,6bti", "'6bti' is not a preset"),
        ("--preset 2,5bpw", "'2' is not a preset"),
        ("--format mlx,ggml", "'ggml' is not a format"),
        ("--preset ,", "lists nothing"),
        ("--preset 4bit,6bit --method bets", "'bets' is not a method"),
        ("--format mlx,gguf --max-kl 0.1", "one format"),
    ],
)
def test_a_mistake_is_refused_before_any_rung(tiny, cli, flags, words):
    cli("convert", tiny(), *flags.split()).refused(words)
    assert [path.name for path in Path().iterdir()] == ["tiny"]


def test_a_rung_whose_folder_is_taken_or_whose_scales_overflow_stops_no_other(tiny):
    source = tiny()
    rewrite(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0, :1].fill_(1e7))
    Path("tiny-8bit-mlx").mkdir()
    Path("tiny-8bit-mlx/notes.txt").write_text("Mine.")
    ladder = hubquant.convert(source, preset="4bit,8bit", format="gptq,mlx")
    assert made(ladder) == ["4bit mlx"]
    assert [failure.title for failure in ladder.failures] == ["4bit in gptq", "8bit in gptq", "8bit in mlx"]
    assert Path("tiny-8bit-mlx/notes.txt").exists()


@pytest.mark.slow
def test_a_rerun_makes_only_what_is_missing_or_damaged(tiny):
    source, options = tiny(), {"method": "gptq", "measure": True, **QUICK}
    first = hubquant.convert(source, **RUNGS, **options)
    again = hubquant.convert(source, **RUNGS, **options)
    assert made(again) == []
    assert [each.plan.artifacts for each in again.conversions] == [each.plan.artifacts for each in first.conversions]
    shard = next(Path("tiny-6bit-mlx").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    Path("tiny-GGUF/tiny-4bit.gguf").unlink()
    ladder = hubquant.convert(source, preset="4bit,6bit,8bit", format="mlx,gguf", **options)
    assert made(ladder) == ["6bit mlx", "8bit mlx", "4bit gguf", "8bit gguf"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["settings", "weights", "one row", "tokenizer", "config", "text"])
def test_a_rerun_makes_again_what_would_come_out_differently(tiny, change):
    source, text = tiny(), Path("text.txt")
    text.write_text(" ".join(map(str, range(300))))
    options = {"preset": ["4bit"], "format": "mlx,gguf", "method": "imatrix", "calibration": text, **QUICK}
    hubquant.convert(source, **options)
    if change == "settings":
        options["set"] = ["*.1.*=8"]
    elif change == "weights":
        rewrite(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.5))
    elif change == "one row":
        rewrite(source, lambda tensors: tensors["model.embed_tokens.weight"][300].mul_(1.5))
    elif change == "text":
        text.write_text(" ".join(map(str, range(300, 600))))
    else:
        file = source / ("config.json" if change == "config" else "tokenizer.json")
        file.write_text(json.dumps(read_json(file) | ({"rope_theta": 77.0} if change == "config" else {}), indent=3))
    if change == "weights":  # It is then another model, which does not take the place of the first unasked.
        with pytest.raises(hubquant.InputError, match="--force"):
            hubquant.convert(source, **options)
    assert made(hubquant.convert(source, force=change == "weights", **options)) == ["4bit mlx", "4bit gguf"]


def test_a_rerun_adds_an_evaluation_and_the_cards_choices_without_converting(tiny):
    source = tiny()
    hubquant.convert(source, **RUNGS)
    ladder = hubquant.convert(source, eval=True, tags="story", **RUNGS, **QUICK)
    assert made(ladder) == []
    for rung in ladder.conversions:
        card = (rung.output / "README.md").read_text()
        assert "- story" in card
        assert all(f"{each.evaluation.kl:.4f} ±" in card for each in ladder.conversions)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"max_disk": "1GB"}], ids=["from folders", "relayed"])
def test_a_pushed_ladder_is_a_collection_and_a_fresh_machine_repeats_nothing(tiny, hub, flags):
    hub.add_repo("org/model", tiny())
    ladder = hubquant.convert("org/model", output="out", push=True, **RUNGS, **flags)
    repos = ["me/model-4bit-mlx", "me/model-6bit-mlx", "me/model-GGUF"]
    (collection,) = hub.collections.values()
    assert collection["items"] == repos
    assert ladder.collections == [f"{hub.url}/collections/{collection['slug']}"]
    for repo in repos:
        card = hub.files(repo)["README.md"].decode()
        assert [other for other in repos if f"(https://huggingface.co/{other})" not in card] == [repo]
        assert f"(https://huggingface.co/collections/{collection['slug']})" in card
        assert "../" not in card
    before = commits(hub)
    assert made(hubquant.convert("org/model", output="out", push=True, **RUNGS, **flags)) == []
    shutil.rmtree("out", ignore_errors=True)
    assert made(hubquant.convert("org/model", output="out", push=True, **RUNGS, **flags)) == []
    assert commits(hub) == before


def test_a_later_rung_renews_the_earlier_tables_and_leaves_their_owners_edits(tiny, hub):
    hub.add_repo("org/model", tiny())
    hubquant.convert("org/model", preset="3bit,4bit,5bit", eval=True, push=True, **QUICK)
    files = hub.files("me/model-4bit-mlx")
    edited = files["README.md"].replace(b"## Use", "Mein Lieblingsmodell ✓\n\n## Use".encode()).replace(b"\n", b"\r\n")
    hub.add_repo("me/model-4bit-mlx", files | {"README.md": edited})
    hub.add_repo("me/model-5bit-mlx", hub.files("me/model-5bit-mlx") | {"README.md": b"All mine."})
    with Path("model-3bit-mlx/README.md").open("a") as card:
        card.write("A local remark.\n")

    hubquant.convert("org/model", preset="8bit", eval=True, push=True, **QUICK)
    for repo in ("me/model-3bit-mlx", "me/model-4bit-mlx"):
        assert b"[8bit](https://huggingface.co/me/model-8bit-mlx)" in hub.files(repo)["README.md"]
        assert b">8bit</text>" in hub.files(repo)["sizes.svg"]
    before, _, after = re.split(rb"<!--.*?-->", edited)
    assert hub.files("me/model-4bit-mlx")["README.md"].startswith(before)
    assert hub.files("me/model-4bit-mlx")["README.md"].endswith(after.lstrip())
    assert hub.files("me/model-5bit-mlx")["README.md"] == b"All mine."
    local = Path("model-3bit-mlx/README.md").read_text()
    assert "[8bit](../model-8bit-mlx)" in local
    assert local.endswith("A local remark.\n")


def test_a_table_is_not_taken_for_an_edit(tiny, hub):
    source, progress = tiny(), Listener()
    hubquant.convert(source, preset="4bit,6bit", push=True)
    hubquant.convert(source, preset="4bit", group_size=32, push=True, progress=progress)
    assert hubquant.evaluate("tiny-6bit-mlx", source=source, **QUICK).notes == []
    assert "edited" not in progress.said
    assert not Path("tiny-4bit-mlx/README.old.md").exists()
    assert b"[6bit]" in hub.files("me/tiny-4bit-mlx")["README.md"]


def test_folders_that_are_pushed_one_by_one_find_each_other(tiny, hub):
    for rung in hubquant.convert(tiny(), preset="4bit,6bit").conversions:
        hubquant.push(rung.output, repo="team/")
    assert b"[6bit](https://huggingface.co/team/tiny-6bit-mlx)" in hub.files("team/tiny-4bit-mlx")["README.md"]


def test_lone_pushes_stay_alone_and_a_public_card_does_not_tell_of_a_private_sibling(tiny, hub):
    source = tiny()
    for preset in ("2bit", "3bit"):
        hubquant.convert(source, preset=preset, push=True)
    assert hub.collections == {}
    assert b"Which size" not in hub.files("me/tiny-3bit-mlx")["README.md"]
    hubquant.convert(source, preset="4bit,6bit", push=True, repo="team/ours")
    hubquant.convert(source, preset="8bit", push=True, repo="team/secret", private=True)
    assert b"team/ours-6bit-mlx" in hub.files("team/secret")["README.md"]
    assert b"secret" not in hub.files("team/ours-6bit-mlx")["README.md"]


def test_a_token_that_cannot_make_a_collection_still_publishes_and_links(tiny, hub):
    progress = Listener()
    hub.fail("POST", "/api/collections$", 403)
    assert hubquant.convert(tiny(), preset="4bit,6bit", push=True, progress=progress).ok
    assert "was not updated" in progress.said
    assert b"[6bit]" in hub.files("me/tiny-4bit-mlx")["README.md"]


@pytest.mark.slow
def test_a_stopped_ladder_goes_on(tiny, monkeypatch):
    source, options = tiny(), {"method": "gptq", **RUNGS, **QUICK}
    workspace, calls = session.Session.workspace, []

    def stop_at_the_fourth(*given, **more):
        calls.append(given[1])
        if calls.count("Calibrating (gptq)") == 4:
            raise KeyboardInterrupt
        return workspace(*given, **more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session.Session, "workspace", stop_at_the_fourth)
        hubquant.convert(source, **options)
    assert made(hubquant.convert(source, **options)) == ["6bit gguf"]
    assert weight_files("tiny-4bit-mlx") == weight_files(
        hubquant.convert(source, output="x", method="gptq", **QUICK).output
    )
    assert not list(Path().rglob(".hubquant-*"))


def test_a_pushed_rung_that_no_longer_matches_its_source_is_made_and_pushed_again(tiny, hub):
    hubquant.convert(source := tiny(), preset=["4bit"], push=True)
    before = hub.files("me/tiny-4bit-mlx")
    shard = next(Path("tiny-4bit-mlx").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    assert made(hubquant.convert(source, preset=["4bit"], push=True)) == ["4bit mlx"]
    assert shard.read_bytes() == before[shard.name]


def test_a_rerun_measures_again_on_a_changed_text_and_counts_another_context(tiny):
    source, text, figures = tiny(), Path("text.txt"), []
    for start, context in ((0, 128), (500, 64)):
        text.write_text(" ".join(map(str, range(start, start + 300))))
        (rung,) = hubquant.convert(source, preset=["4bit"], eval=text, context=context, **QUICK).conversions
        figures.append(rung.evaluation.kl)
        assert rung.plan.run_memory.context == context
        assert f"a context of {context} tokens" in (rung.output / "README.md").read_text()
    assert rung.reused
    assert figures[0] != figures[1]


@pytest.mark.slow
def test_an_edited_card_outlasts_new_figures_and_a_new_gguf_file(tiny, hub):
    hubquant.convert(source := tiny(), push=True, **RUNGS)
    for repo in ("me/tiny-4bit-mlx", "me/tiny-GGUF"):
        hub.add_repo(repo, hub.files(repo) | {"README.md": hub.files(repo)["README.md"] + b"Mine."})
    ladder = hubquant.convert(source, preset="4bit,8bit", format="mlx,gguf", eval=True, push=True, **QUICK)
    for repo in ("me/tiny-4bit-mlx", "me/tiny-GGUF"):
        card = hub.files(repo)["README.md"].decode()
        assert card.endswith("Mine.")
        assert all(f"{each.evaluation.kl:.4f} ±" in card for each in ladder.conversions)


def test_no_table_describes_weights_that_have_been_replaced(tiny, hub):
    hubquant.convert(source := tiny(), preset="6bit,8bit", push=True)
    rewrite(source, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    hubquant.convert(source, preset="4bit", output="other", repo="tiny-8bit-mlx", push=True, force=True)
    assert re.findall(rb"\| \W+(\dbit)", hub.files("me/tiny-8bit-mlx")["README.md"]) == [b"4bit"]
    assert re.findall(rb"\| \W+(\dbit)", hub.files("me/tiny-6bit-mlx")["README.md"]) == [b"6bit"]


def test_a_relayed_rung_whose_upload_fails_stops_no_other(tiny, hub):
    hub.fail("POST", "tiny-4bit-mlx/commit", 503, times=100)
    ladder = hubquant.convert(tiny(), preset="4bit,8bit", push=True, max_disk="1GB")
    assert made(ladder) == ["8bit mlx"]
    assert [(failure.preset, failure.status) for failure in ladder.failures] == [("4bit", 1)]


def test_rungs_that_fit_max_disk_only_alone_are_relayed_in_turn_but_refused_into_folders(tiny, hub):
    source, progress = tiny(), Listener()
    plans = hubquant.plan(source, preset="4bit,8bit").plans
    with pytest.raises(hubquant.InputError, match="too little"):
        hubquant.convert(source, preset="4bit,8bit", max_disk=plans[1].disk_bytes)
    ladder = hubquant.convert(
        source, preset="4bit,8bit", push=True, max_disk=plans[1].min_disk_bytes, progress=progress
    )
    assert made(ladder) == ["4bit mlx", "8bit mlx"]
    assert progress.said.count("one at a time") == 1


def test_a_warning_names_its_rung_unless_it_concerns_all(tiny):
    source, progress = tiny(), Listener()
    hubquant.convert(source, preset="3bit,6bit", progress=progress)
    (warning,) = (line for line in progress.said.splitlines() if "--method best" in line)
    assert warning.startswith("tiny-3bit-mlx: ")
    progress.said = ""
    hubquant.convert(source, preset="2bit,3bit", force=True, progress=progress)
    (warning,) = (line for line in progress.said.splitlines() if "--method best" in line)
    assert not warning.startswith("tiny")
