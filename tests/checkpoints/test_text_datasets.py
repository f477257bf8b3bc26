"""Calibration text, in the forms in which people have it."""

import codecs
import gzip
import json
from pathlib import Path

import pytest
import transformers

import hubquant
from hubquant.calibration.tokens import fingerprint, read_windows, unseen_windows
from hubquant.checkpoints.text_datasets import open_text
from support.tiny import write_tiny

DOCUMENTS = [f"Naïve document {number}, 中文 too.\nIts second line." for number in range(20)]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
PLAIN = "\n\n".join(DOCUMENTS)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(write_tiny(tmp_path_factory.mktemp("tiny"), "llama"))


def windows(location, tokenizer, purpose="calibration", count=8, length=64):
    return read_windows(open_text(location, purpose, hubquant.Progress()), tokenizer, count, length)


def test_few_short_windows_can_be_spread_over_many_documents(tokenizer):
    def spread(count, length):
        return read_windows(open_text(None, "calibration", hubquant.Progress()), tokenizer, count, length, spread=True)

    assert spread(8, 64).equal(windows(None, tokenizer, length=512)[:, :64])
    assert spread(8, 512).equal(windows(None, tokenizer, length=512))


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


@pytest.mark.slow
def test_the_bundled_texts_are_long_enough_and_apart(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    calibration, evaluation = (
        windows(None, tokenizer, count=999, length=512),
        windows(None, tokenizer, "evaluation", 32, 512),
    )
    assert len(calibration) >= 128
    assert len(unseen_windows(evaluation, fingerprint(calibration))) == 32


@pytest.mark.slow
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


class Counting:
    """A tokenizer that notes the most characters that it was given at once, which set the memory that it takes."""

    def __init__(self, tokenizer):
        self.tokenizer, self.bos_token_id, self.most = tokenizer, tokenizer.bos_token_id, 0

    def __call__(self, text, **options):
        self.most = max(self.most, len(text))
        return self.tokenizer(text, **options)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "no-suffix"])
def test_only_the_start_of_a_text_without_line_breaks_is_tokenized(tokenizer, name):
    text, counting = PLAIN.replace("\n", " ") * 2000, Counting(tokenizer)
    Path(name).write_text(text if name == "a.txt" else json.dumps({"text": text}), encoding="utf-8")
    assert windows(name, counting).flatten().tolist() == tokenizer(text[:9000])["input_ids"][: 8 * 64]
    assert counting.most < 100_000 < len(text)


def test_a_long_line_is_read_in_pieces_and_counts_as_one_line(monkeypatch):
    monkeypatch.setattr("hubquant.checkpoints.text_datasets._LONGEST_PIECE", 4)
    Path("a.txt").write_bytes(b"0123456789\ncaf\xe9")
    documents = open_text("a.txt", "calibration", hubquant.Progress()).documents
    assert [next(documents) for _ in range(3)] == ["0123", "4567", "89\n"]
    with pytest.raises(hubquant.InputError, match=r"a\.txt, line 2"):
        next(documents)


def test_a_long_document_of_few_tokens_is_read_further(monkeypatch):
    def by_word(text, **_):
        return {"input_ids": [int(word) for word in text.split() if word != "a"]}

    by_word.bos_token_id = None
    text = "".join(f"{number:<100}" for number in range(9000))
    assert windows([text], by_word, count=40).flatten().tolist() == list(range(40 * 64))


WEATHER = {"name": "weather", "arguments": {"city": "Oslo"}}
OPENAI_CALL = {"id": "call_1", "type": "function", "function": WEATHER | {"arguments": '{"city": "Oslo"}'}}
WITH_TOOLS = (
    "{% for m in messages %}{{ m.role + ':' + m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %};{% endfor %}"
)
AS_TEXT = 'user:Rain?;assistant:{"name": "weather", "arguments": {"city": "Oslo"}};tool:Yes;'
WITHOUT_TOOLS = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"
REFUSING_TOOLS = "{% if messages[1].tool_calls %}{{ raise_exception('no') }}{% endif %}" + WITHOUT_TOOLS


def rendered_call(tokenizer, turn, name="a.jsonl", content="Yes"):
    from pyarrow import Table, parquet

    result = {"role": "tool", "tool_call_id": "call_1", "content": content}
    record = {"messages": [{"role": "user", "content": "Rain?"}, {"role": "assistant", **turn}, result]}
    Path("a.jsonl").write_text(json.dumps(record))
    if name == "a.parquet":
        parquet.write_table(Table.from_pylist([record]), name)
    return tokenizer.decode(windows(name, tokenizer, count=999, length=1).flatten())


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "turn",
    [
        {"content": None, "tool_calls": [OPENAI_CALL]},
        {"content": "", "tool_calls": [{"type": "function", "function": WEATHER}]},
        {"tool_calls": [WEATHER]},
        {"content": None, "tool_calls": json.dumps([OPENAI_CALL])},
        {"content": None, "function_call": OPENAI_CALL["function"]},
    ],
)
def test_tool_calls_go_through_the_chat_template(tokenizer, monkeypatch, turn, name):
    monkeypatch.setattr(tokenizer, "chat_template", WITH_TOOLS)
    assert rendered_call(tokenizer, turn, name) == "user:Rain?;assistant:weather(Oslo);tool:Yes;"


@pytest.mark.parametrize("template", [WITHOUT_TOOLS, REFUSING_TOOLS])
def test_tool_calls_become_text_where_the_template_would_lose_them(tokenizer, monkeypatch, template):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    assert rendered_call(tokenizer, {"content": None, "tool_calls": [OPENAI_CALL]}) == AS_TEXT


@pytest.mark.parametrize("turn", [{"text": "misnamed"}, {"content": None, "tool_calls": [{"id": "no function"}]}])
def test_a_turn_with_neither_content_nor_a_call_is_refused(tokenizer, turn):
    with pytest.raises(hubquant.InputError, match=r"a\.jsonl, line 1"):
        rendered_call(tokenizer, turn)


@pytest.mark.parametrize("result", [{"rain": True}, [{"rain": True}], [1, 2], 7])
def test_a_tools_result_may_be_any_json(tokenizer, monkeypatch, result):
    monkeypatch.setattr(tokenizer, "chat_template", WITH_TOOLS)
    assert f"tool:{json.dumps(result)};" in rendered_call(tokenizer, {"tool_calls": [WEATHER]}, content=result)


def test_a_dataset_file_that_is_too_large_to_download_is_refused(tokenizer, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 100)
    hub.add_repo("org/data", {"train.txt": b"word " * 99})
    with pytest.raises(hubquant.InputError, match=r"train\.txt of org/data is too large"):
        windows("org/data", tokenizer)
