"""Rerankers and embedding models in llama-server, held against their sources in transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import hubquant
from hubquant.formats.format import Additions
from support import tiny_dense
from support.gguf_judges import first_file, keys_in, llama_server, tensors_in
from support.judges import load_in_transformers
from support.tiny import write_tiny

SOURCE = Path("source")
FLOATS = {"format": "gguf", "set": ["*=float"]}
QUERY, DOCUMENTS = "Sky?", ["Blue", "Bees make honey.", "Air scatters light", "42"]
# As Qwen3-Reranker's card builds it.
QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
OWN_TEMPLATE = (
    "{% for role in ('system', 'query', 'document') %}"
    "{{ role }}={{ (messages | selectattr('role', 'eq', role) | first).content }};{% endfor %}Fits?"
)


def write_files(files):
    for name, content in files.items():
        (SOURCE / name).parent.mkdir(exist_ok=True)
        (SOURCE / name).write_text(content if isinstance(content, str) else json.dumps(content))


def with_scoring(**config):
    """Adds sentence-transformers' files, as Qwen's rerankers have them."""
    write_files(
        {
            "modules.json": [{"path": "1_LogitScore"}],
            "1_LogitScore/config.json": {"true_token_id": 70, "false_token_id": 9} | config,
            "config_sentence_transformers.json": {"prompts": {"query": "Rank it"}, "default_prompt_name": "query"},
            "chat_template.jinja": OWN_TEMPLATE,
        }
    )


def assert_scores(file, prompt, answers):
    model, tokenizer = load_in_transformers(SOURCE), transformers.AutoTokenizer.from_pretrained(SOURCE)
    with torch.no_grad():
        texts = (tokenizer(prompt.format(QUERY, each), return_tensors="pt").input_ids for each in DOCUMENTS)
        expected = [model(tokens).logits[0, -1, answers].softmax(0)[0].item() for tokens in texts]
    with llama_server("-m", file, "--reranking") as post:
        results = post("rerank", query=QUERY, documents=DOCUMENTS)["results"]
    assert [each["index"] for each in results] == list(np.argsort(expected)[::-1])
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(expected)[::-1], abs=0.002)


def test_a_refresh_never_keeps_a_scoring_head_that_is_missing_or_has_other_answers():
    def heads():
        files = map(first_file, hubquant.convert(SOURCE, preset="Q4_0,Q8_0", output="out").conversions)
        return [(head := tensors_in(file).get("cls.output.weight")) and head.data.tobytes() for file in files]

    write_tiny(SOURCE, "qwen3")
    with_scoring()
    write_files({"README.md": "---\npipeline_tag: text-generation\n---\n"})
    assert heads() == [None, None]
    write_files({"README.md": "---\npipeline_tag: text-ranking\n---\n"})
    assert all(before := heads())
    with_scoring(true_token_id=71)
    assert {*heads()}.isdisjoint(before)


@pytest.mark.parametrize("kind", ["tied", "untied", "qwen3_vl"])
def test_a_reranker_scores_by_its_own_answers_and_prompt(kind):
    if kind == "qwen3_vl":
        tiny_dense.write_dense(SOURCE, kind)
    else:
        write_tiny(SOURCE, "qwen3", dtype="float32", tied=kind == "tied")
    with_scoring()
    result = hubquant.convert(SOURCE, **FLOATS)
    assert_scores(first_file(result), "system=Rank it;query={};document={};Fits?", [70, 9])
    card = (result.output / "README.md").read_text()
    assert ("llama-server --reranking" in card, "pipeline_tag: text-ranking" in card) == (True, True)
    assert not any("does not say" in note for note in result.plan.notes)


def test_a_reranker_that_only_its_card_tells_gets_qwens_answers_and_prompt():
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tiny(SOURCE, "qwen3", dtype="float32"))
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save_pretrained(SOURCE)
    write_files({"README.md": "---\npipeline_tag: text-ranking\n---\n"})
    result = hubquant.convert(SOURCE, **FLOATS)
    assert_scores(first_file(result), QWEN_PROMPT, tokenizer.convert_tokens_to_ids(["yes", "no"]))
    assert any("yes against no" in note for note in result.plan.notes)


@pytest.mark.parametrize(("kind", "config"), [("qwen2", {}), ("qwen3", {"false_token_id": None})])
def test_a_reranker_that_llama_cpp_cannot_score_says_so(kind, config):
    write_tiny(SOURCE, kind)
    with_scoring(**config)
    result = hubquant.convert(SOURCE, format="gguf")
    assert "cls.output.weight" not in tensors_in(first_file(result))
    assert not any("pooling" in key for key in keys_in(first_file(result)))
    card = (result.output / "README.md").read_text()
    assert ("meaningless scores" in card, "--reranking" in card) == (True, False)


@pytest.mark.parametrize("token", [10**6, -1, "70", True])
def test_an_answer_that_the_model_lacks_is_refused(cli, token):
    write_tiny(SOURCE, "qwen3")
    with_scoring(true_token_id=token)
    cli("plan", SOURCE, "--format", "gguf").refused("1_LogitScore/config.json")


@pytest.mark.slow
def test_a_reranker_is_calibrated_evaluated_and_verified():
    write_tiny(SOURCE, "qwen3", tied=False)
    with_scoring()
    result = hubquant.convert(SOURCE, format="gguf", method="gptq", samples=2, seq_len=32, eval=True)
    assert tensors_in(first_file(result))["cls.output.weight"].tensor_type.name == "F32"
    assert hubquant.verify(result.output, source=SOURCE).notes == []


def test_a_copy_from_before_scoring_heads_stays_current(monkeypatch):
    write_tiny(SOURCE, "qwen3")
    with_scoring()
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.formats.gguf.reranking.scoring_head", lambda *_: Additions())
        hubquant.convert(SOURCE, format="gguf")
    write_files({"LICENSE": "New terms."})
    (again,) = hubquant.convert(SOURCE, format="gguf", preset="Q4_K_M,").conversions
    assert again.reused
    assert "--reranking" not in (again.output / "README.md").read_text()


@pytest.mark.parametrize(("is_causal", "pooling"), [(False, "mean_tokens"), (False, "cls_token"), (True, "lasttoken")])
def test_an_embedding_model_gives_the_sources_vector(is_causal, pooling):
    write_tiny(SOURCE, "qwen3", dtype="float32", is_causal=is_causal)
    write_files({"modules.json": [], "1_Pooling/config.json": {f"pooling_mode_{pooling}": True}})
    tokens = transformers.AutoTokenizer.from_pretrained(SOURCE)(DOCUMENTS[1], return_tensors="pt").input_ids
    with torch.no_grad():
        (states,) = load_in_transformers(SOURCE).model(tokens).last_hidden_state
    expected = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[pooling].numpy()
    with llama_server("-m", first_file(hubquant.convert(SOURCE, **FLOATS)), "--embeddings") as post:
        post("v1/embeddings", input=DOCUMENTS[1][:9])  # What it keeps of an earlier text must not be reused.
        (found,) = post("v1/embeddings", input=DOCUMENTS[1])["data"]
    assert np.linalg.norm(found["embedding"] - expected / np.linalg.norm(expected)) < 0.005
