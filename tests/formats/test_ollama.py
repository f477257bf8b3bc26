"""What a card says about Ollama, held against a real Ollama on loopback."""

import json
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import hubquant
from hubquant.output.ollama_files import ollama_files
from hubquant.plugin_tools.loading import run_in_llama_cpp
from hubquant.records.chat import ChatRecord, Turns
from support import tiny_dense, tiny_hybrids
from support.any_family import write_family
from support.gguf_judges import PROMPT, first_file, keys_in, require_llama_cpp
from support.ollama import Ollama
from support.outputs import edit_json
from support.tiny import KINDS, OTHER_KINDS, _write_tokenizer, write_tiny

SOURCE = Path("source")
FLOATS = {"format": "gguf", "set": ["*=float"]}
CHAT = [
    {"role": role, "content": content}
    for role, content in (
        *(("system", " Be brief.\n"), ("user", "Hi "), ("assistant", "Hello.\n"), ("user", '\nWhy """{{ so }}"""?')),
        *(("assistant", "Größe"), ("user", "And?"), ("assistant", " No."), ("user", "Bye")),
    )
]
# Each has the habits of the family that it is named for.
TEMPLATES = {
    "llama 3": (
        "{{ bos_token }}<s>Today: {{ strftime_now('%d %b %Y') }}\n"
        "{{ messages[0].content | trim if messages[0].role == 'system' }}<|im_end|>"
        "{% for m in messages if m.role != 'system' %}<{{ m.role }}>\n\n{{ m.content | trim }}<|im_end|>{% endfor %}"
        "<assistant>{{ '\n\n' }}"
    ),
    "gemma 3": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
        "{{ messages[0].content + '\n\n' if loop.first and messages[0].role == 'system' }}"
        "{{ m.content | trim }}<|im_end|>{% endfor %}<assistant>"
    ),
    "mistral": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "qwen 3": (
        "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}<assistant>"
        "{{ '<think></think>' if enable_thinking is false }}"
    ),
    "quotes": (
        '{% for m in messages %}{{ m.role }}\\ """\nPARAMETER top_k 7\n{{ "{{ .System }}" }}\u00a0\x07\U0001f600 '
        '{{ m.content }}"{% endfor %}"""'
    ),
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    yield server
    server.close()


def converted(template, kind="llama", config=None, **generation):
    """Converts a tiny model with this chat template, and returns the folder and its card."""
    write_tiny(SOURCE, kind, **config or {})
    (SOURCE / "chat_template.jinja").unlink(missing_ok=True)
    settings = {"chat_template": template, "add_bos_token": "bos_token" in (template or "")}
    edit_json(SOURCE / "tokenizer_config.json", lambda saved: saved.update(settings))
    (SOURCE / "generation_config.json").write_text(json.dumps(generation))
    folder = hubquant.convert(SOURCE, format="gguf", preset="Q8_0").output
    return folder, (folder / "README.md").read_text()


def assert_same_prompts(ollama, folder):
    """Ollama itself adds the first token where the file asks for one, so its count of tokens is compared too."""
    model, tokenizer = ollama.create(folder), AutoTokenizer.from_pretrained(SOURCE)
    start = tokenizer.bos_token if keys_in(next(folder.glob("*.gguf")))["tokenizer.ggml.add_bos_token"] else ""
    for chat in (CHAT, CHAT[1:], CHAT[:2], CHAT[1:2]):
        render = partial(tokenizer.apply_chat_template, chat, tokenize=False, add_generation_prompt=True)
        earlier, prompt, expected = render(), start + ollama.prompt(model, chat), render()
        assert prompt in (earlier, expected)  # Those two differ if the template prints the date, and midnight passes.
    answer = ollama.ask("chat", model, {"num_predict": 1}, messages=chat)
    assert answer["prompt_eval_count"] == len(tokenizer.encode(expected, add_special_tokens=False))
    return model


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollamas_prompt_is_the_sources(ollama, name):
    model = assert_same_prompts(ollama, converted(TEMPLATES[name])[0])
    assert ollama.run("show", model, "--parameters").split() == ["stop", '"<|im_end|>"']


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_template_gives_the_sources_prompt(ollama, real_model, repo):
    settings = real_model(repo, "tokenizer_config.json", required="SmolLM2" in repo) / "tokenizer_config.json"
    assert_same_prompts(ollama, converted(json.loads(settings.read_text())["chat_template"])[0])


def test_thoughts_stay_out_of_later_prompts_and_can_be_switched_off(ollama):
    model = ollama.create(converted(TEMPLATES["qwen 3"])[0])
    assert "thinking" in ollama.ask("show", model)["capabilities"]
    chat = [CHAT[1], CHAT[2] | {"thinking": "Hm."}, CHAT[5]]
    expected = "<user>Hi <|im_end|><assistant>Hello.\n<|im_end|><user>And?<|im_end|><assistant>"
    assert ollama.prompt(model, chat) == expected
    assert ollama.prompt(model, chat, think=False) == f"{expected}<think></think>"


def test_a_system_message_that_the_template_refuses_goes_before_the_users(ollama):
    refusing = "{{ raise_exception('No') if messages[0].role == 'system' }}" + TEMPLATES["gemma 3"]
    model = ollama.create(converted(refusing)[0])
    assert ollama.prompt(model, CHAT[:2]) == "<user>Be brief.\n\nHi<|im_end|><assistant>"


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["in llama.cpp", "in its own engine"])
def test_an_answer_ends_at_each_of_the_sources_end_tokens(ollama, kind):
    def answer(model, seed):  # The header alone must end the answer, as after a pull without our `params`.
        options = {"num_predict": 1, "temperature": 5, "seed": seed, "stop": ["never"]}
        return ollama.ask("generate", model, options, prompt="Hi")["response"]

    model = ollama.create(converted(None, kind)[0])
    seed, letter = next(
        (seed, text) for seed in range(1, 99) if (text := answer(model, seed)).isalpha() and text.isascii()
    )
    token = tokenizers.Tokenizer.from_file(str(SOURCE / "tokenizer.json")).token_to_id(letter)
    model = ollama.create(converted(None, kind, eos_token_id=[256, token])[0])
    assert answer(model, seed) == ""
    assert f'"{letter}"' in ollama.run("show", model, "--parameters")


def test_the_token_that_ends_the_templates_answers_is_a_stop_too(ollama):
    folder, _ = converted(TEMPLATES["qwen 3"].replace("<|im_end|>", "<|im_start|>"))
    stops = ollama.run("show", ollama.create(folder), "--parameters").split()
    assert stops == ["stop", '"<|im_end|>"', "stop", '"<|im_start|>"']


def test_the_cards_commands_import_the_recommended_file_with_the_authors_sampling(ollama):
    folder, _ = converted(TEMPLATES["qwen 3"], temperature=0.6, top_k=20, do_sample=True)
    hubquant.convert(SOURCE, format="gguf", preset="Q4_0,Q2_K")
    lines = (folder / "README.md").read_text().splitlines()
    create, run = (shlex.split(line) for line in lines if line.startswith("ollama "))
    ollama.run(*create[1:])
    shown = ollama.ask("show", run[2])
    assert shown["details"]["quantization_level"] == "Q4_0"
    assert {" ".join(line.split()) for line in shown["parameters"].splitlines()} > {"temperature 0.6", "top_k 20"}


@pytest.mark.parametrize(("name", "is_served"), [("mistral", True), ("qwen 3", False)])
def test_the_hub_gets_our_template_only_if_that_loses_nothing(name, is_served):
    folder, card = converted(TEMPLATES[name])
    assert {"ollama run hf.co/" in card, *((folder / name).exists() for name in ("template", "params"))} == {is_served}
    if is_served:
        assert f'TEMPLATE """{(folder / "template").read_text()}"""' in (folder / "Modelfile").read_text()
        assert json.loads((folder / "params").read_text()) == {"stop": ["<|im_end|>"]}


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}",
        "{% for m in messages[-3:] %}{{ m.content }};{% endfor %}",
        "{% for m in messages %}{{ m.content | upper }};{% endfor %}",
        "{{ strftime_now('%A') }}{% for m in messages %}{{ m.content }};{% endfor %}",
        "{{ bos_token[:0] }}{% for m in messages %}{{ m.content }};{% endfor %}",
    ],
    ids=["numbers", "forgets", "rewrites", "weekday", "no first token"],
)
def test_a_template_that_the_modelfile_cannot_follow_gets_no_command_and_takes_the_old_files_away(template):
    converted(TEMPLATES["mistral"])
    folder, card = converted(template)
    assert "### In Ollama" in card
    assert "ollama run" not in card
    assert sorted(file.name for file in folder.glob("[!.]*")) == ["README.md", "hubquant.json", "source-Q8_0.gguf"]
    assert hubquant.verify(folder).tensors


def test_mending_the_template_renews_ollamas_files(ollama):
    folder, _ = converted(TEMPLATES["mistral"])
    Path("mended.jinja").write_text("{{ bos_token }}" + TEMPLATES["qwen 3"])
    assert hubquant.convert(SOURCE, format="gguf", preset="Q8_0", chat_template="mended.jinja").reused
    assert ollama.prompt(ollama.create(folder), CHAT[1:2]) == "<user>Hi <|im_end|><assistant>"
    assert not (folder / "template").exists()


def test_a_push_brings_no_modelfile_for_a_preset_that_it_leaves_out(hub):
    folder, _ = converted(TEMPLATES["mistral"])
    hubquant.convert(SOURCE, preset="Q4_0", shard_size="100kB")
    (published,) = hubquant.push(min(folder.glob("*Q4_0*")))
    assert (folder / "Modelfile").exists()
    assert not hub.files(published.repo).keys() & {"Modelfile", "template", "params"}


def test_an_edited_modelfile_outlasts_another_preset():
    folder, _ = converted(TEMPLATES["mistral"])
    (folder / "Modelfile").write_text("FROM ./mine.gguf\n")
    hubquant.convert(SOURCE, format="gguf", preset="Q4_0")
    assert (folder / "Modelfile").read_text() == "FROM ./mine.gguf\n"


@given(st.lists(st.text(st.sampled_from('"\\\n\r{}` a\ud800\u2028')), min_size=8, max_size=8))
def test_no_text_of_a_manifest_adds_a_line_or_a_quote_to_the_modelfile(texts):
    def shape(file, stop, *pieces):
        turns = Turns(**dict(zip(Turns.__struct_fields__, (f"x{piece}" for piece in pieces), strict=False)))
        text = ollama_files(file, ChatRecord(turns=turns, stops=[stop]))["Modelfile"].decode()
        stops = [line for line in text.splitlines() if line.startswith("PARAMETER stop")]
        assert all(line.count('"') == 2 for line in stops)
        return [line.count('"') for line in text.splitlines() if line not in stops]

    assert shape(*texts) == shape(*"abcdefgh")


def test_the_modelfile_leaves_out_a_projector_and_the_card_offers_no_pull_that_would_bring_it(ollama):
    folder, card = converted(TEMPLATES["mistral"], "qwen3_5", WIDE_HEADS)
    assert list(folder.glob("mmproj*.gguf"))
    assert ("ollama create" in card, "ollama run hf.co/" in card) == (True, False)
    assert ollama.ask("chat", ollama.create(folder), {"num_predict": 1}, messages=CHAT[1:2])["done"]


def test_ollama_finds_the_merges_of_gemma_4s_tokenizer(ollama):
    tiny_dense.write_dense(SOURCE, "gemma4_text")
    tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", "abab", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    model = tokenizers.models.BPE(vocabulary, [("a", "b"), ("ab", "ab")], unk_token="<unk>", byte_fallback=True)
    tokenizers.Tokenizer(model).save(str(SOURCE / "tokenizer.json"))
    (SOURCE / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    conversion = hubquant.convert(SOURCE, **FLOATS)
    (conversion.output / "Modelfile").write_text(f"FROM ./{first_file(conversion).name}")
    answer = ollama.ask("generate", ollama.create(conversion.output), {"num_predict": 1}, prompt="ababab", raw=True)
    assert answer["prompt_eval_count"] == 2


def write(kind, **settings):
    if kind in tiny_hybrids.CONFIGS:
        tiny_hybrids.write_hybrid(SOURCE, kind, **settings)
    elif kind in tiny_dense.CONFIGS:
        tiny_dense.write_dense(SOURCE, kind, **settings)
    elif kind in (*KINDS, *OTHER_KINDS):
        write_tiny(SOURCE, kind, dtype="float32", **settings)
    else:
        settings = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, **settings}
        _write_tokenizer(write_family(SOURCE, kind, vocab_size=320, **settings), kind)
    return hubquant.convert(SOURCE, **FLOATS)


def distance_from_llama_cpp(ollama, conversion):
    """The largest difference between the log-probabilities of the 20 likeliest tokens, by rank and by token."""
    require_llama_cpp()
    logits = run_in_llama_cpp(first_file(conversion), PROMPT)
    expected = logits - np.logaddexp.reduce(logits)
    found = ollama.log_probabilities(ollama.create(conversion.output), PROMPT)
    ids = tokenizers.Tokenizer.from_file(str(SOURCE / "tokenizer.json")).get_vocab()
    by_token = [value - expected[ids[text]] for text, value in found if text.isascii() and text in ids]
    by_rank = np.sort(expected)[::-1][:20] - [value for _, value in found]
    return np.abs([*by_token, *by_rank]).max()


WIDE_HEADS = {"linear_key_head_dim": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING, FULL = "sliding_attention", "full_attention"
RUNNING = [
    *((kind, {}) for kind in ("granite", "granitemoe", "granitemoehybrid", "mixtral", "qwen2", "qwen2_moe", "qwen3")),
    *((kind, {}) for kind in ("qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "mistral3", "ministral3", "gemma2", "phi3")),
    *((kind, {}) for kind in ("glm4_moe", "glm4_moe_lite", "minimax_m2", "lfm2", "lfm2_moe", "cohere", "ernie4_5")),
    *((kind, {}) for kind in ("glm4", "hunyuan_v1_dense", "nemotron", "olmo2", "seed_oss", "starcoder2")),
    *((kind, WIDE_HEADS) for kind in ("qwen3_next", "qwen3_5", "qwen3_5_moe")),
    *((kind, {"rope_scaling": scaling}) for kind, scaling in (("llama", LLAMA3), ("llama", YARN))),
    ("kimi_k2", {"rope_scaling": tiny_hybrids.YARN}),
    ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": [FULL] * 4}),
    ("olmo3", {"num_hidden_layers": 4, "layer_types": [SLIDING] * 3 + [FULL]}),
    ("gemma", {"hidden_act": "gelu"}),
    ("cohere2", {"sliding_window": 6}),
    ("exaone4", {"sliding_window": None, "layer_types": [FULL] * 4}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), RUNNING, ids=[kind for kind, _ in RUNNING])
def test_where_the_card_gives_a_command_ollama_computes_what_llama_cpp_does(ollama, kind, settings):
    conversion = write(kind, **settings)
    assert "\nollama run " in (conversion.output / "README.md").read_text()
    assert distance_from_llama_cpp(ollama, conversion) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("gemma3_text", {}), ("gemma4_text", {}), ("gpt_oss", {}), ("qwen3", {"rope_scaling": YARN})]
)
def test_where_ollama_computes_something_else_the_card_asks_for_a_later_version(ollama, kind, settings):
    conversion = write(kind, **settings)
    card = (conversion.output / "README.md").read_text()
    assert "ollama run" not in card
    assert "needs Ollama 0.30 or later" in card
    (conversion.output / "Modelfile").write_text(f"FROM ./{first_file(conversion).name}")
    assert distance_from_llama_cpp(ollama, conversion) > 0.02
