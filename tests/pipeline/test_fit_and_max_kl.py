"""`--fit` and `--max-kl` choose the size: by a machine's memory, or by a limit on the KL divergence."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

import hubquant
from hubquant.pipeline import ladder
from support.outputs import read_json
from support.tiny import write_tiny
from support.tiny_deepseek import write_deepseek
from support.tiny_dense import write_dense
from support.tiny_hybrids import write_hybrid

QUICK = {"samples": 8, "seq_len": 64}
CONTEXT = 256  # mlx-lm's caches grow in steps of this.
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "phi3", "gemma3_text", "gpt_oss", "qwen3_next", "qwen3_5"], write_tiny),
    **dict.fromkeys(["olmo3", "gemma2", "gemma4_text", "gemma4-small", "gemma4-large"], write_dense),
    **dict.fromkeys(["deepseek_v32", "glm4_moe_lite", "lfm2", "nemotron_h", "granitemoehybrid"], write_hybrid),
    "V3": write_deepseek,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_cache_is_as_large_as_the_one_that_mlx_lm_holds(kind):
    FAMILIES[kind](Path("source"), kind)
    result = hubquant.convert("source", preset="8bit", group_size=32, context=CONTEXT)
    model, _ = load_model(result.output)
    cache = make_prompt_cache(model)
    for length in (CONTEXT - 1, 1):  # A prompt, and a generated token, which trims the sliding windows.
        mx.eval(model(mx.zeros((1, length), mx.int32), cache=cache))
    held = sum(each.nbytes for _, each in tree_flatten([own.state for own in cache]) if isinstance(each, mx.array))
    assert result.plan.run_memory.cache_bytes == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize("format", ["mlx", "gguf", "auto-round"])
def test_fit_leaves_room_for_the_context_and_the_headroom(tiny, format):
    source = tiny(hidden_size=256, intermediate_size=512, max_position_embeddings=4096)
    memory = hubquant.plan(source, preset="6bpw", format=format, context=256).run_memory.total_bytes
    short, long = (hubquant.plan(source, fit=memory, format=format, context=context) for context in (256, "384"))
    assert 0.9 * memory < short.run_memory.total_bytes <= memory
    assert long.run_memory.total_bytes <= memory
    assert long.weight_bytes < short.weight_bytes
    assert short.run_memory.headroom_bytes == pytest.approx(0.2 * short.run_memory.total_bytes, abs=1)


def test_a_fitted_model_is_named_for_its_machine_and_its_card_repeats_it(tiny, cli):
    source = tiny()
    result = cli("convert", source, "--fit", "1MB", "--context", "256", "--json").json
    assert result["name"] == "tiny-fit1MB-mlx"
    size = read_json("tiny-fit1MB-mlx/hubquant.json")["settings"]["size"]
    assert f"--size {size}" in Path("tiny-fit1MB-mlx/README.md").read_text()
    assert hubquant.plan(source, size=size).modules == result["modules"]
    shown = cli("plan", source, "--context", "32k").out
    assert "of KV cache for 32,768 tokens" in shown
    assert "to convert" in shown


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fit 1MB --context 1m", ("KV cache for 1,048,576 tokens", "Lower --context", "give --size 1MB")),
        ("--fit 50kB --context 16", ("--fit 50kB cannot be reached", "for the weights")),
        ("--fit 1GB --preset 4bit", ("--preset and --fit",)),
        ("--fit lots", ("--fit", "not a size")),
        ("--context long", ("--context", "32k")),
        ("--max-kl 0", ("--max-kl", "above 0")),
        ("--max-kl nan", ("--max-kl", "above 0")),
        ("--eval --samples 1", ("--samples", "2 or more")),
    ],
)
def test_an_impossible_goal_is_refused(tiny, cli, flags, words):
    cli("convert", tiny(), *flags.split()).refused(*words)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_max_kl_finds_a_small_output_under_it_in_three_conversions(tiny, hub, monkeypatch, format):
    source, conversions, execute = tiny(hidden_size=256, intermediate_size=512), [], ladder.execute
    options = {"format": format, "measure": True, **QUICK}
    limit = round(hubquant.convert(source, output="usual", preset="4.5bpw", eval=True, **options).evaluation.kl, 4)
    monkeypatch.setattr(ladder, "execute", lambda *given, **more: conversions.append(1) or execute(*given, **more))
    result = hubquant.convert(source, max_kl=limit, push=True, **options)
    assert 1 <= len(conversions) <= 3
    assert result.evaluation.kl <= limit
    assert result.plan.label == f"kl{limit:g}"
    assert hubquant.verify(result.output, source=source).compared
    assert not list(result.output.glob(".*"))
    assert json.loads(hub.files(result.published[0].repo)["hubquant.json"])["measurements"]["evaluation"]["kl"] <= limit
    smaller = hubquant.convert(source, output="smaller", size=0.9 * result.plan.weight_bytes, eval=True, **options)
    assert smaller.evaluation.kl > limit


def test_a_limit_that_no_size_meets_publishes_nothing(tiny, hub, cli):
    outcome = cli("convert", tiny(), "--max-kl", "1e-12", "--samples", 4, "--seq-len", 32, "--push")
    outcome.refused("No trial measured under", "is kept as", status=1)
    assert [list(hub.files(repo)) for repo in hub.repos] == [[".gitattributes"]]


@pytest.mark.slow
def test_a_search_after_a_failed_one_keeps_the_folders_other_files(tiny):
    source, options = tiny(), {"format": "gguf", **QUICK}
    hubquant.convert(source, preset="Q4_0", method="imatrix", **options)
    with pytest.raises(hubquant.HubquantError, match="No trial"):
        hubquant.convert(source, max_kl=1e-12, **options)
    hubquant.convert(source, max_kl=0.5, **options)
    assert sorted(file.name for file in Path("tiny-GGUF").glob("*.gguf")) == [
        "imatrix.gguf",
        "tiny-Q4_0.gguf",
        "tiny-kl0.5.gguf",
    ]
    assert hubquant.verify("tiny-GGUF", source=source).compared


def test_with_presets_max_kl_holds_back_the_rungs_over_it(tiny, hub):
    source = tiny()
    limit = hubquant.convert(source, output="middle", eval=True, **QUICK).evaluation.kl
    for _ in range(2):
        ladder = hubquant.convert(source, preset="2bit,8bit", max_kl=limit, push=True, **QUICK)
        assert [each.plan.label for each in ladder.conversions] == ["8bit"]
        assert "is not published" in ladder.failures[0].error
        assert list(hub.files("me/tiny-2bit-mlx")) == [".gitattributes"]
    assert hubquant.verify("tiny-2bit-mlx").tensors
    assert not list(Path().rglob(".hubquant-*"))


def test_a_copy_that_is_held_back_still_becomes_private(tiny, hub):
    hub.add_repo("org/model", tiny())
    config = 'namespace = "me"\n[[model]]\nsource = "org/model"\nallow = ["unlicensed"]\n'
    limit = "max_kl = 1e-9\nsamples = 2\nseq_len = 32\n"
    for more, status in (("", "converted"), (limit, "held-back"), (f"{limit}private = true", "skipped")):
        Path("mirror.toml").write_text(config + more)
        assert hubquant.mirror("mirror.toml").counts == {status: 1}
    assert hub.repos["me/model-4bit-mlx"].private


@pytest.mark.slow
def test_a_mirror_publishes_figures_and_holds_back_what_fails_them_once(tiny, hub):
    hub.add_repo("org/model", source := tiny())
    limit = hubquant.convert(source, output="middle", eval=True, **QUICK).evaluation.kl
    entry = (
        'source = "org/model"\npresets = ["2bit", "6bit", "8bit"]\nallow = ["unlicensed"]\nsamples = 8\nseq_len = 64'
    )

    def mirror(more):
        Path("mirror.toml").write_text(f'namespace = "me"\n[[model]]\n{entry}\ncollection = true\n{more}')
        return [result.status for result in hubquant.mirror("mirror.toml").results]

    assert mirror(f"max_kl = {limit}") == ["held-back", "converted", "converted"]
    assert list(hub.files("me/model-2bit-mlx")) == [".gitattributes"]
    card = hub.files("me/model-8bit-mlx")["README.md"].decode()
    assert "on 8 windows of 64 tokens" in card
    assert "[6bit]" in card
    assert mirror(f"max_kl = {limit}") == ["skipped", "up-to-date", "up-to-date"]
    assert mirror("max_kl = 100") == ["converted", "up-to-date", "up-to-date"]
    assert mirror('eval = true\ntags = ["story"]') == ["refreshed"] * 3
    card = hub.files("me/model-8bit-mlx")["README.md"].decode()
    assert "- story" in card
    assert "[2bit]" in card
    assert mirror('eval = true\ntags = ["story"]') == ["up-to-date"] * 3
