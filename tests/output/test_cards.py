"""What a publisher can say on a card, and what the card must say whether they like it or not."""

import codecs
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import hubquant
from hubquant.text import format_size
from hubquant_cards import EMPTY_SIZES, Point, size_against_loss, with_sizes, without_sizes
from support.tiny import rewrite

TEMPLATE = (
    "---\nlanguage: de\n---\n# Größe {{preset}} of {{ name }}\n\nAt {{ repo }}: {{ size }}. {% raw %}\n\n{{ body }}\n"
)


def card_of(hub, repo):
    return ModelCard(hub.files(repo)["README.md"].decode())


def title_of(card):
    return next(line for line in card.text.splitlines() if line.startswith("# "))


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_the_title_follows_the_repo_and_that_is_no_edit(tiny, hub, cli, format):
    source = tiny(name="checkpoint-500")
    first = cli("convert", source, "--format", format, "--push", "--repo", "me/Story_Teller")
    assert title_of(card_of(hub, "me/Story_Teller")) == "# Story_Teller"
    assert "names no base model and no licence. Convert with --base-model and --license" in first.err
    assert (
        "edited"
        not in cli("convert", source, "--format", format, "--push", "--repo", "me/Story_Teller", "--preset", "8bit").err
    )


def test_flags_name_a_fine_tune_and_give_its_base_licence_and_tags(tiny, hub, cli):
    flags = "--name Teller --base-model https://huggingface.co/org/base --license MIT --tags story,chat --push"
    outcome = cli("convert", tiny(name="checkpoint-500"), *flags.split())
    card = card_of(hub, "me/Teller-4bit-mlx")
    assert "warning" not in outcome.err
    assert title_of(card) == "# Teller-4bit-mlx"
    assert card.text.count("checkpoint-500") == 1  # In the command that repeats it.
    assert (card.data.base_model, card.data.get("base_model_relation"), card.data.license) == (
        "org/base",
        "finetune",
        "mit",
    )
    assert card.data.tags[-2:] == ["story", "chat"]
    assert hubquant.verify("Teller-4bit-mlx", source="checkpoint-500").compared


def test_a_download_of_the_base_is_its_quantized_copy(tiny):
    card = ModelCard.load(hubquant.convert(tiny(name="Base"), base_model="org/base").output / "README.md")
    assert card.data.get("base_model_relation") == "quantized"


def test_the_sources_tags_and_datasets_are_carried_where_they_hold(tiny):
    source = tiny()
    (source / "README.md").write_text(
        "---\ntags: [safetensors, onnx, code, FP8, 8-bit, chat]\ndatasets: [org/data]\n---\n"
    )
    data = ModelCard.load(hubquant.convert(source).output / "README.md").data
    assert data.tags == ["mlx", "quantized", "hubquant", "code", "chat"]
    assert data.datasets == ["org/data"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [TEMPLATE.encode(), codecs.BOM_UTF8 + TEMPLATE.replace("\n", "\r\n").encode(), TEMPLATE.encode("utf-16")],
    ids=["plain", "windows", "utf-16"],
)
def test_a_template_frames_the_card_however_it_was_saved(tiny, hub, saved):
    Path("card.md").write_bytes(saved)
    result = hubquant.convert(tiny(), card_template="card.md", push=True)
    card = card_of(hub, "me/tiny-4bit-mlx")
    size = f"{result.plan.weight_bytes / 1000:.2f} kB"
    assert card.text.lstrip().startswith(f"# Größe 4bit of tiny-4bit-mlx\n\nAt me/tiny-4bit-mlx: {size}. {{% raw %}}\n")
    assert "## Use" in card.text
    assert (card.data.language, card.data.library_name) == ("de", "mlx")
    Path("card.md").unlink()
    hubquant.evaluate(result.output, source="tiny", samples=2, seq_len=32)
    assert all(words in (result.output / "README.md").read_text() for words in ("# Größe", "## Quality"))


@pytest.mark.parametrize(
    ("flags", "template", "words"),
    [
        ("--card-template card.md", b"{{ crad }}", ("{{ crad }} is no placeholder", "card, body")),
        ("--card-template card.md", b"---\na: [\n---\n", ("not valid YAML",)),
        ("--card-template card.md", b"Gr\xf6\xdfe", ("Save it as UTF-8",)),
        ("--card-template card.md", b"", ("with text in it",)),
        ("--card-template absent.md", b"", ("absent.md",)),
        ("--name ../x", b"", ("--name", "letters")),
        ("--base-model llama", b"", ("--base-model", "org/model")),
    ],
)
def test_a_bad_choice_is_refused(tiny, cli, flags, template, words):
    Path("card.md").write_bytes(template)
    cli("convert", tiny(), *flags.split()).refused(*words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--preset 4bit", "--format gguf --preset Q4_0", "--preset 4bit --card-template card.md"]
)
def test_a_ruined_copy_is_warned_of_before_the_push_and_on_its_card(tiny, hub, cli, flags):
    source = tiny()
    rewrite(source, lambda tensors: tensors["model.norm.weight"].mul_(100))  # Now each small error changes the token.
    Path("card.md").write_text("All is well.")
    evaluation = ("--max-kl", 1000, "--samples", 2, "--seq-len", 64)
    outcome = cli("convert", source, *evaluation, "--push", "--repo", "x", *flags.split())
    assert outcome.err.index("badly damaged") < outcome.err.index("Uploading")
    assert "> [!WARNING]" in card_of(hub, "me/x").text


def test_a_sound_copy_has_no_warning(tiny):
    result = hubquant.convert(tiny(), preset="8bit", eval=True, samples=2, seq_len=64)
    assert result.evaluation.notes == []
    assert "WARNING" not in (result.output / "README.md").read_text()


def test_an_output_that_stays_mostly_float_is_not_titled_by_its_preset(tiny, hub):
    result = hubquant.convert(tiny("granitemoe"), format="gptq", push=True)
    title = title_of(card_of(hub, result.published[0].repo))
    assert title == f"# tiny, partly quantized: {result.plan.disk_bpw:.1f} bits per weight"


@given(st.text().filter(lambda text: "<!--" not in text), st.booleans())
def test_a_table_of_sizes_comes_and_goes_without_a_trace(text, has_heading):
    card = f"{text}\n## Use\n{text}" if has_heading else text
    assert without_sizes(with_sizes(with_sizes(card, EMPTY_SIZES), EMPTY_SIZES)) == card


@given(st.lists(st.tuples(st.integers(1000, 10**12), st.floats(-1e-9, 50)), min_size=1, max_size=8))
def test_every_point_of_a_plot_lies_within_it(figures):
    plot = ElementTree.fromstring(size_against_loss([Point(*each, "<a>", "b & c") for each in figures]))
    circles = plot.findall("{*}circle")
    assert len(circles) == len(figures)
    assert all(0 < float(each.get("cx")) < 720 and 0 < float(each.get("cy")) < 400 for each in circles)


def test_text_from_the_source_stays_text_on_the_card(tiny):
    attack = "<img src=x> [a](https://x) {{ 6*7 }}\n```\n# big"
    source = tiny(name="<b>[x](y)")
    (source / "README.md").write_text(
        f"---\nlicense: other\nlicense_name: {json.dumps(attack + chr(10) + '---')}\n---\n"
    )
    rewrite(source, lambda tensors: tensors.update({attack: torch.ones(1)}))
    card = ModelCard.load(hubquant.convert(source, output="out", drop=["<img*"]).output / "README.md")
    html = MarkdownIt().render(card.text)
    assert not any(mark in html for mark in ("<img", "<b>", "<a ", "<h1>big", " 42"))
    assert "&lt;img src=x&gt;" in html
    assert card.data.license_name.startswith(attack)
    assert card.data.base_model is None  # A folder's name is no Hub id.


def test_the_card_says_what_the_copy_can_still_do(tiny):
    source = tiny("qwen3_5")
    whole = ModelCard.load(hubquant.convert(source, output="a").output / "README.md")
    text_only = ModelCard.load(hubquant.convert(source, output="b", drop=["vision", "mtp"]).output / "README.md")
    assert (whole.data.pipeline_tag, text_only.data.pipeline_tag) == ("image-text-to-text", "text-generation")
    assert "--image" in whole.text
    assert "--draft-model" in whole.text
    assert "--image" not in text_only.text
    assert "--draft-model" not in text_only.text


def test_the_first_screen_has_the_size_the_memory_the_loss_and_the_command_without_jargon(tiny):
    rung, _ = hubquant.convert(tiny(), preset="4bit,8bit", eval=True, samples=2, seq_len=32).conversions
    first_screen = ModelCard.load(rung.output / "README.md").text.partition("## Which size")[0]
    times = min(round(100 * rung.evaluation.top1_agreement), 99)
    sizes = map(format_size, (rung.plan.weight_bytes, rung.plan.run_memory.total_bytes))
    assert [each for each in (*sizes, f" {times} times in 100", "mlx_lm.generate") if each not in first_screen] == []
    assert [word for word in ("KL", "per weight", "erplexity") if word in first_screen] == []
    assert len(first_screen.splitlines()) < 30


def test_a_card_says_which_bit_widths_differ_from_its_preset(tiny):
    card = hubquant.convert(tiny(), preset="Q4_0", set=["blk.0.attn_q=8"]).output / "README.md"
    assert "| Bit widths set by hand | blk.0.attn_q=8 |" in card.read_text()


def test_the_labels_of_close_points_do_not_cover_each_other():
    points = [Point(size, kl, "Q4_K_M", series) for series in "abc" for size, kl in ((10**8, 0.2), (2 * 10**8, 0.01))]
    plot = ElementTree.fromstring(size_against_loss([*points, Point(10**7, 1, "", "a"), Point(10**9, 1e-3, "", "a")]))
    places = [(text.get("x"), text.get("y")) for text in plot.findall("{*}text") if text.text == "Q4_K_M"]
    assert len(set(places[::2])) == len(set(places[1::2])) == 3
