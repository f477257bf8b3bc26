"""Calibration text, in the forms in which people have it."""

import codecs
import gzip
import json
from pathlib import Path

import pytest
import transformers

import hubquant
from hubquant.running.tokens import fingerprint, read_windows, unseen
from hubquant.sources.texts import open_text
from support.tiny import write_tiny

DOCUMENTS = [f"Naïve document {number}, 中文 too.\nIts second line." for number in range(20)]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
PLAIN = "\n\n".join(DOCUMENTS)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(write_tiny(tmp_path_factory.mktemp("tiny"), "llama"))


def windows(location, tokenizer, purpose="calibration", count=8, length=64):
    return read_windows(open_text(location, purpose, hubquant.Progress()), tokenizer, count, length)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", codecs.BOM_UTF8 + PLAIN.encode()),
        ("a.txt", ("\n\n" + PLAIN).replace("\n", "\r\n").encode()),
        ("a.txt", PLAIN.encode("utf-16")),
        ("a.jsonl", LINES.encode()),
        ("no-suffix", LINES.replace("}\n", "}\r\n\r\n").encode("utf-16")),
        ("a.jsonl", LINES.replace('"text"', '"id": 1, "body"').encode("utf-8-sig")),
        ("a.jsonl", LINES.replace('"text"', '"url": "x", "Content"').encode()),
        ("a.jsonl", b'{"id": 0, "text": null}\n' + LINES.encode()),
        ("a.jsonl", json.dumps([{"text": text} for text in DOCUMENTS]).encode()),
        ("a.jsonl", LINES.replace('"text"', '"document": 3, "body"').encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(DOCUMENTS, indent=1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_text_as_people_save_it_gives_the_clean_tokens(tokenizer, name, data):
    Path(name).write_bytes(data)
    assert windows(name, tokenizer).flatten().tolist() == tokenizer(PLAIN)["input_ids"][: 8 * 64]


@pytest.mark.parametrize(
    "line", [b'{"text": "cut', b'{"question": "a", "answer": "b"}', b'{"messages": [1]}', b'{"text": "caf\xe9"}', b"7"]
)
def test_a_bad_line_is_named(tokenizer, line):
    Path("a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(hubquant.InputError, match=r"a\.jsonl, line 3"):
        windows("a.jsonl", tokenizer)


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
                {"role": "assistant", "content": "Ho"},
            ]
        },
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
    ],
)
def test_chats_go_through_the_chat_template(tokenizer, record):
    Path("a.jsonl").write_text(json.dumps(record))
    text = tokenizer.decode(windows("a.jsonl", tokenizer, count=99, length=1).flatten())
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>\n"


def test_a_template_that_prints_the_date_gives_the_same_on_any_day(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ 'Today: ' + strftime_now('%d %B %Y') }}.")
    Path("a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    assert tokenizer.decode(windows("a.jsonl", tokenizer, count=99, length=1).flatten()) == "Today: 1 January 2025."


def test_a_hub_dataset_gives_its_training_split_to_calibrate_and_its_test_split_to_evaluate(tokenizer, hub):
    from pyarrow import parquet, table

    parquet.write_table(table({"id": range(20), "text": DOCUMENTS}), "train.parquet")
    files = {
        "a/test.txt": b"held out " * 99,
        "a/train-0.parquet": Path("train.parquet").read_bytes(),
        "b/x.txt": b"b" * 999,
    }
    hub.add_repo("org/data", files)
    assert windows("org/data", tokenizer).flatten().tolist() == tokenizer(PLAIN)["input_ids"][: 8 * 64]
    assert tokenizer.decode(windows("org/data", tokenizer, "evaluation")[0]).startswith("held out")
    assert tokenizer.decode(windows("org/data:b/", tokenizer)[0]) == "b" * 64
    assert all("/datasets/" in path for _, path, _ in hub.log if "org/data" in path)


def test_the_bundled_texts_are_long_enough_and_apart(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    calibration, evaluation = (
        windows(None, tokenizer, count=999, length=512),
        windows(None, tokenizer, "evaluation", 32, 512),
    )
    assert len(calibration) >= 128
    assert len(unseen(evaluation, fingerprint(calibration))) == 32


def test_too_little_bundled_text_gives_fewer_samples_and_says_so(tiny):
    source = tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    notes = hubquant.convert(source, method="imatrix", samples=99_999, seq_len=32).plan.notes
    assert any("99999 became" in note for note in notes)


@pytest.mark.parametrize("stray", ['{"source": "web"}', '{"Text": null, "source": "web"}', "{}"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_record_without_text_is_not_read_from_another_field(tokenizer, stray, place):
    lines = LINES.splitlines()
    Path("a.jsonl").write_text("\n".join([*lines[:place], stray, *lines[place:]]))
    assert windows("a.jsonl", tokenizer).flatten().tolist() == tokenizer(PLAIN)["input_ids"][: 8 * 64]


@pytest.mark.parametrize("lines", ['{"body": "a"}\n{"source": "web"}', '{"text": "a"}\n{"id": "x", "source": "web"}'])
def test_a_file_that_changes_its_field_is_refused_at_that_line(tokenizer, lines):
    Path("a.jsonl").write_text(lines)
    with pytest.raises(hubquant.InputError, match=r"a\.jsonl, line 2"):
        windows("a.jsonl", tokenizer)
