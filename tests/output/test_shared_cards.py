"""A GGUF card lets a reader choose one file, and fetch it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import hubquant
from hubquant.output.generated_files import card_files
from hubquant.output.reconciling.contents import manifest_in
from hubquant.records.manifest import EvaluationRecord
from support.tiny import write_tiny

LOSS = EvaluationRecord("a text", 4, 32, 0.0, 0.001, 5.0, 0.1, 5.0, 0.1, 0.9, 0.01, [0.1])


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    source = write_tiny(folder / "tiny", "llama", hidden_size=256, intermediate_size=256)
    hubquant.convert(source, format="gguf", preset="Q2_K,Q4_K_M,Q6_K,Q8_0,bf16", output=folder)
    return folder / "tiny-GGUF"


def card_with(ladder, **losses):
    first, *others = (
        each.with_evaluation(replace(LOSS, kl=losses[each.variant]) if each.variant in losses else None)
        for each in manifest_in(ladder).variants
    )
    return card_files(first.with_variants(first, others))["README.md"].decode()


def tables_of_sizes(card):
    tables = re.findall("<table>.*?</table>", MarkdownIt().enable("table").render(card), re.DOTALL)
    return [table for table in tables if "<th>Preset</th>" in table]


@pytest.mark.parametrize(
    ("losses", "preset", "words"),
    [
        ({"Q2_K": 0.3, "Q4_K_M": 0.03, "Q6_K": 0.004, "Q8_0": 0.001}, "Q4_K_M", "smallest file"),
        ({"Q2_K": 0.6, "Q4_K_M": 0.09, "Q6_K": 0.02, "Q8_0": 0.001}, "Q6_K", "smallest file"),
        ({"Q2_K": 0.04, "Q4_K_M": 0.003}, "Q2_K", "smallest file"),
        ({"Q2_K": 3, "Q4_K_M": 0.4, "Q6_K": 0.1, "Q8_0": 0.2, "BF16": 0}, "Q6_K", "its loss is moderate"),
        ({"Q4_K_M": 0.4}, "Q6_K", "a guess"),
        ({}, "Q4_K_M", "a guess"),
    ],
)
def test_the_recommendation_follows_the_measured_loss(ladder, losses, preset, words):
    card = card_with(ladder, **losses)
    assert re.search(rf"\*\*Take {preset}\*\*.*{words}", card)
    assert re.findall(r"\*\*(\w+)\*\* \(recommended\)", card) == [preset]
    assert f"llama-cli -hf path/to/tiny-GGUF:{preset}\n" in card
    assert f" tiny-{preset}.gguf hubquant.json " in card


def test_no_damaged_file_is_recommended(ladder):
    assert "recommended" not in card_with(ladder, Q2_K=3, Q4_K_M=3, Q6_K=3, Q8_0=3, BF16=3)


def test_a_card_has_one_table_of_sizes_and_still_names_the_other_formats(tiny):
    hubquant.convert(tiny(), preset="4bit,8bit", format="mlx,gguf")
    card = Path("tiny-GGUF/README.md").read_text()
    (table,) = tables_of_sizes(card)
    assert re.findall('href="(.*?)"', table) == ["tiny-4bit.gguf", "tiny-8bit.gguf"]
    assert "[4bit](../tiny-4bit-mlx)" in card
    (table,) = tables_of_sizes(Path("tiny-4bit-mlx/README.md").read_text())
    assert table.count("<tr>") == 5
