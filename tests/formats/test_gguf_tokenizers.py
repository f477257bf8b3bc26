"""The tokenizer in a GGUF file, held against the source's by llama.cpp's own programs."""

import base64
import json
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import hubquant
from hubquant.formats.gguf.tokenizer_keys import BUILT_IN_STOP_TOKENS
from hubquant.formats.gguf.tokenizer_reading import PRE_TOKENIZERS
from support.gguf_judges import first_file, keys_in, require_llama_cpp, run, token_ids
from support.outputs import edit_json
from support.tiny import CHAT_TEMPLATE, write_tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = Path("source")
NARROW = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "num_hidden_layers": 1, "tied": True}
MIXED_TEXT = (
    "Hello, world! It's 2026-12-25; WE'VE paid $1234567.89 (or 3,14 €) for camelCaseWords and HTTPServers.\n\n"
    "def f(x):\n\tif x >= 10:  return x**2  # naïve/ok\r\n    \n"
    "Übermäßig große Straße. Привет, мир! 你好，世界。今日はカタカナ 한국어 नमस्ते दुनिया مرحبا 🙂👍🏽\n"  # noqa: RUF001
    "https://example.org/a/b?c=1&d=22 ...  and   spaces at the end  "
)
# llama.cpp's rules that go by case cut words at combining marks, and Kimi's does not cut them at a capital.
WITHOUT_MARKS = MIXED_TEXT.replace("नमस्ते दुनिया", "")
KIMI_TEXT = WITHOUT_MARKS.replace("camelCaseWords", "")
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def with_tokenizer(tokenizer, kind="llama", **settings):
    """Writes a model that has this tokenizer and some spare rows."""
    write_tiny(SOURCE, kind, vocab_size=tokenizer.get_vocab_size() + 5, **(NARROW if kind == "llama" else {}))
    tokenizer.save(str(SOURCE / "tokenizer.json"))
    (SOURCE / "tokenizer_config.json").write_text(json.dumps(settings))


def converted(**options):
    return first_file(hubquant.convert(SOURCE, format="gguf", **options))


def with_stop_tokens(*names, others=()):
    """Writes a model whose answers end at these tokens, and returns their ids."""
    tokenizer = byte_level(*PRE_TOKENIZERS["qwen2"])
    tokenizer.add_special_tokens([*names, *others])
    with_tokenizer(tokenizer, eos_token=names[0])
    ids = [tokenizer.token_to_id(name) for name in names]
    for file in ("config.json", "generation_config.json"):
        edit_json(SOURCE / file, lambda config: config.update(eos_token_id=ids))
    return ids


def stops_in_llama_cpp(file):
    """The ids that llama.cpp lists, while it loads the file, as ending an answer."""
    require_llama_cpp()
    log = subprocess.run(["llama-tokenize", "--model", file, "--prompt", "a"], capture_output=True, check=True).stderr
    return {int(id) for id in re.findall(rb"EOG token += (\d+)", log)}


def byte_level(*patterns):
    """Its merges come from unsplit text, so they join across any border that a wrong rule would not draw."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, pieces = as_bytes.alphabet(), [MIXED_TEXT[start : start + 3] for start in range(len(MIXED_TEXT))]
    tokenizer.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    return tokenizer


def sentencepiece(normalizer):
    """As transformers saves those of Llama 2, Mixtral, Phi-3 and Gemma. Only bytes spell the text's second half."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizer
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(special_tokens=first, max_token_length=6, show_progress=False)
    tokenizer.train_from_iterator([MIXED_TEXT[:180]], trainer)
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    "repo", [SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2"]
)
def test_a_real_tokenizer_gives_the_same_ids(real_model, repo):
    folder = real_model(repo, "tokenizer.json", "tokenizer_config.json", required=repo == SMOLLM2)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with_tokenizer(tokenizer)
    shutil.copy(folder / "tokenizer_config.json", SOURCE)
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    text = f"{special[-1]}user\n{MIXED_TEXT}{special[0]} {MIXED_TEXT}"
    assert token_ids(converted(), text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("rule", PRE_TOKENIZERS)
def test_each_known_pattern_splits_as_llama_cpps_rule_of_that_name(rule):
    with_tokenizer(tokenizer := byte_level(*PRE_TOKENIZERS[rule]))
    text = WITHOUT_MARKS if rule in ("gpt-4o", "tekken") else MIXED_TEXT
    assert token_ids(converted(), text) == tokenizer.encode(text).ids


def test_the_text_tells_all_rules_apart():
    assert len({tuple(byte_level(*patterns).encode(MIXED_TEXT).tokens) for patterns in PRE_TOKENIZERS.values()}) == len(
        PRE_TOKENIZERS
    )


@pytest.mark.parametrize("before", [[], [normalizers.Prepend("▁")]], ids=["as Gemma", "as Llama 2"])
def test_a_sentencepiece_tokenizer_gives_the_same_ids(before):
    tokenizer = sentencepiece(normalizers.Sequence([*before, normalizers.Replace(" ", "▁")]))
    with_tokenizer(tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    assert token_ids(converted(), MIXED_TEXT) == tokenizer.encode(MIXED_TEXT).ids


def test_kimis_tiktoken_file_gives_the_same_ids_and_its_code_is_only_read():
    with_tokenizer(
        tokenizer := byte_level(KIMI_PATTERN), auto_map={"AutoTokenizer": ["tokenization_kimi.TikToken", None]}
    )
    (SOURCE / "tokenizer.json").unlink()
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): id for token, id in tokenizer.get_vocab().items()}
    (SOURCE / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), n) for t, n in ranks.items()))
    (SOURCE / "tokenization_kimi.py").write_text(f'raise SystemExit\npat_str = r"""{KIMI_PATTERN}"""\n')

    def joined(word):
        """By tiktoken's rule: of all neighbours that make a token, those of the lowest rank are joined first."""
        parts = [bytes([byte_of[char]]) for char in word]
        while pairs := [(ranks[a + b], n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
            place = min(pairs)[1]
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        return parts

    words = tokenizer.pre_tokenizer.pre_tokenize_str(KIMI_TEXT)
    assert token_ids(converted(), KIMI_TEXT) == [ranks[part] for word, _ in words for part in joined(word)]


def test_a_fine_tune_that_adds_tokens_works():
    tokenizer = byte_level(*PRE_TOKENIZERS["qwen2"])
    tokenizer.add_tokens(["<think>", "naïve word"])
    tokenizer.add_special_tokens(["<|end of turn|>"])
    with_tokenizer(tokenizer, eos_token={"content": "<|end of turn|>"})
    file, text = converted(), "<think>a naïve word<|end of turn|>\n"
    assert token_ids(file, text) == tokenizer.encode(text).ids
    assert keys_in(file)["tokenizer.ggml.eos_token_id"] == tokenizer.token_to_id("<|end of turn|>")


def test_tokens_of_an_older_added_tokens_file_are_carried():
    with_tokenizer(tokenizer := byte_level(*PRE_TOKENIZERS["qwen2"]))
    (SOURCE / "added_tokens.json").write_text(json.dumps({"<new>": tokenizer.get_vocab_size()}))
    ids = token_ids(converted(), "a<new>")
    assert ids == AutoTokenizer.from_pretrained(SOURCE)("a<new>").input_ids
    assert ids[-1] == tokenizer.get_vocab_size()


def test_a_special_token_that_is_not_named_is_not_the_word_none():
    tokenizer = byte_level(*PRE_TOKENIZERS["qwen2"])
    tokenizer.add_tokens(["None"])
    with_tokenizer(tokenizer, bos_token=None, unk_token=None)
    edit_json(SOURCE / "generation_config.json", lambda config: config.update(bos_token_id=7, eos_token_id=8))
    ids = {key.split(".")[-1]: id for key, id in keys_in(converted()).items() if key.endswith("_token_id")}
    assert (ids["bos_token_id"], ids["eos_token_id"]) == (7, 8)
    assert tokenizer.token_to_id("None") not in ids.values()


def test_a_source_without_an_end_token_is_refused(cli):
    with_tokenizer(byte_level(*PRE_TOKENIZERS["qwen2"]))
    for file in ("config.json", "generation_config.json"):
        edit_json(SOURCE / file, lambda config: config.update(eos_token_id=None))
    cli("plan", SOURCE, "--format", "gguf").refused("eos_token")


@pytest.mark.parametrize(
    "names",
    [
        ("<|im_end|>", "<|endoftext|>", "<|user|>", "<|observation|>"),
        ("<a>", "<|eot_id|>", "<b>", "</s>", "<c>", "<d>"),
        ("<a>", "<b>", "<c>", "<d>", *(name for name in BUILT_IN_STOP_TOKENS if name not in ("<|end|>", "</s>"))),
        ("<a>", "<b>", "<c>", "<d>", "<|end|>"),
    ],
    ids=len,
)
def test_llama_cpp_stops_at_each_of_the_sources_end_tokens(names):
    ids = with_stop_tokens(*names)
    assert stops_in_llama_cpp(file := converted()) == set(ids)
    assert keys_in(file)["tokenizer.ggml.eos_token_id"] == ids[0]


@pytest.mark.parametrize(
    ("names", "others"), [(("<a>", "<b>", "<c>", "<d>", "<e>"), ()), (("<|return|>", "<|end|>"), ("<|call|>",))]
)
def test_an_end_token_at_which_llama_cpp_cannot_stop_is_refused(cli, names, others):
    ids = with_stop_tokens(*names, others=others)
    cli("plan", SOURCE, "--format", "gguf").refused(f"at {names[-1]},", "--accept-differences")
    assert set(ids) - stops_in_llama_cpp(converted(accept_differences=True)) == {ids[-1]}


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("written", ["9", ["9"], 9.0])
def test_an_end_tokens_id_may_be_written_as_text(file, written):
    ids = with_stop_tokens("<a>")
    edit_json(SOURCE / file, lambda config: config.update(eos_token_id=written))
    assert stops_in_llama_cpp(converted()) == {*ids, 9}


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_an_end_tokens_id_that_is_no_number_is_refused(cli, file):
    with_stop_tokens("<a>", others=["<b>"])
    edit_json(SOURCE / file, lambda config: config.update(eos_token_id="<b>"))
    cli("plan", SOURCE, "--format", "gguf").refused(f"eos_token_id in {file} is '<b>'", "the token's id")


@pytest.mark.parametrize("mark", ["lstrip", "rstrip", "single_word", "normalized"])
def test_the_marks_of_a_token_that_the_file_cannot_hold_are_refused(cli, mark):
    tokenizer, text = byte_level(*PRE_TOKENIZERS["qwen2"]), "a <user> bob<user>s"
    tokenizer.add_tokens([tokenizers.AddedToken("<user>", **{mark: True})])
    with_tokenizer(tokenizer)
    is_refused = "--accept-differences" in cli("plan", SOURCE, "--format", "gguf").err
    differs = token_ids(converted(accept_differences=True), text) != tokenizer.encode(text).ids
    assert is_refused == differs == (mark != "normalized")


def test_such_marks_only_get_a_note_where_the_familys_releases_have_them():
    tokenizer = byte_level(*PRE_TOKENIZERS["gpt-4o"])
    tokenizer.add_special_tokens([tokenizers.AddedToken("<|user|>", rstrip=True)])
    with_tokenizer(tokenizer, "phi3")
    assert any("<|user|>" in note for note in hubquant.plan(SOURCE, format="gguf").notes)


def test_a_token_that_is_added_to_phi_3_without_rstrip_is_refused(cli):
    tokenizer = sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))
    marked = [tokenizers.AddedToken(name, rstrip=True, normalized=False) for name in ("</s>", "<|user|>")]
    tokenizer.add_special_tokens([*marked, "<|endoftext|>", "<pad>"])
    with_tokenizer(tokenizer, "phi3", pad_token="<pad>")
    assert token_ids(converted(), "<|user|>\nHello") == tokenizer.encode("<|user|>\nHello").ids
    tokenizer.add_special_tokens(["<new>"])
    tokenizer.save(str(SOURCE / "tokenizer.json"))
    cli("plan", SOURCE, "--format", "gguf").refused("also after <new>", "--accept-differences")
    file = converted(accept_differences=True, output="accepted")
    assert token_ids(file, "<new>\nHello") != tokenizer.encode("<new>\nHello").ids


@pytest.mark.parametrize(
    ("kind", "settings", "saved_scheme", "only_first"),
    [
        ("llama", {"legacy": False}, None, True),
        ("llama", {}, None, True),
        ("llama", {"legacy": True}, "first", False),
        ("llama", {"legacy": False, "add_prefix_space": False}, None, False),
        ("mixtral", {"legacy": False}, None, False),
        ("mixtral", {"legacy": False}, "first", True),
    ],
)
def test_spaces_are_put_where_transformers_puts_them(kind, settings, saved_scheme, only_first):
    tokenizer = sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))
    if saved_scheme:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=saved_scheme, split=False)
    with_tokenizer(tokenizer, kind, tokenizer_class="LlamaTokenizer", eos_token="</s>", **settings)
    conversion, loaded = hubquant.convert(SOURCE, format="gguf"), AutoTokenizer.from_pretrained(SOURCE)
    file, text = first_file(conversion), "Hello</s>Hello"
    assert token_ids(file, "Hello") == loaded("Hello").input_ids
    assert (token_ids(file, text) != loaded(text).input_ids) == only_first
    assert any("after special tokens" in note for note in conversion.plan.notes) == only_first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": r"\d{1,2}"}, "behavior": "Isolated"}}, r"by \d{1,2}"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "a space before the text"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        ({"model": None}, "damaged"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_misread_is_refused_by_the_plan(tiny, cli, change, words):
    edit_json((source := tiny()) / "tokenizer.json", lambda tokenizer: tokenizer.update(change))
    cli("plan", source, "--format", "gguf").refused(words)


def test_a_source_without_a_tokenizer_is_refused(tiny, cli):
    ((source := tiny()) / "tokenizer.json").unlink()
    cli("convert", source, "--format", "gguf").refused("tokenizer.json", "base model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_template_files_win_over_the_config_however_they_were_saved(encoding):
    with_tokenizer(byte_level(*PRE_TOKENIZERS["gpt-2"]), chat_template="outdated")
    (SOURCE / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding=encoding, newline="\r\n")
    (SOURCE / "additional_chat_templates").mkdir()
    (SOURCE / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    keys = keys_in(converted())
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == (CHAT_TEMPLATE, "{{ tools }}")


@pytest.mark.slow
def test_smollm2_answers_through_its_chat_template(real_model):
    source, question = real_model(SMOLLM2), "What is the capital of France?"
    # At 4 bits, ending the answer and going on are so close that the processor's rounding decides.
    file = first_file(hubquant.convert(source, format="gguf", preset="Q8_0"))
    flags = ("--jinja", "--single-turn", "--special", "--temp", 0, "--predict", 40, "--ctx-size", 256, "--threads", 1)
    printed = run("llama-completion", "--model", file, "--prompt", question, *flags)
    messages = [{"role": "user", "content": question}]
    prompt = AutoTokenizer.from_pretrained(source).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert printed.startswith(prompt)
    answer, end, _ = printed.removeprefix(prompt).partition("<|im_end|>")
    assert "Paris" in answer
    assert end


@pytest.mark.parametrize("legacy", [False, True])
def test_a_chat_gets_the_ids_that_transformers_gives_it(legacy):
    tokenizer = sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    with_tokenizer(tokenizer, legacy=legacy, **settings)
    conversion, loaded = hubquant.convert(SOURCE, format="gguf"), AutoTokenizer.from_pretrained(SOURCE)
    file, chat = first_file(conversion), "[INST] Hello [/INST] world</s><s>[INST] paid [/INST]"
    assert token_ids(file, chat) == loaded(f"<s>{chat}", add_special_tokens=False).input_ids
    assert token_ids(file, "Hello" if legacy else " Hello") == loaded("Hello").input_ids
    assert any("lacks its first space" in note for note in conversion.plan.notes) != legacy
