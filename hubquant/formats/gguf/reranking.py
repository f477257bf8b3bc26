"""What llama.cpp needs to rank documents with a reranker that is a language model.

Such a model reads a prompt with a query and a document, and its score is how much it prefers one answer, such as "yes",
to another. llama.cpp wants the head's two rows for those answers as a scoring head, and the prompt as a template.
"""

from collections.abc import Mapping
from typing import Any, cast

from hubquant.checkpoints.chat_rendering import Chat, render_chats
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.source_card import read_origin
from hubquant.errors import CannotRunError, InputError
from hubquant.formats.format import Additions
from hubquant.formats.gguf.pooling import RANK_POOLING
from hubquant.formats.gguf.tokenizer_reading import read_vocabulary
from hubquant.json_text import read_object
from hubquant.model.binding import GgufBinding
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import SCORING_HEAD, Weight
from hubquant.records.results import RANKING_TASK
from hubquant.text import matches

_ANSWERS = ("yes", "no")
_ANSWER_KEYS = ("true_token_id", "false_token_id")  # In the config of sentence-transformers' `LogitScore`.
_ROLES = ("query", "document")  # llama.cpp replaces these words in braces, and sentence-transformers has them as roles.
_TEMPLATE = "tokenizer.chat_template"
_NO_HEAD = "llama.cpp's /rerank gives meaningless scores with this reranker, so read its answer's logprobs instead."
_ASSUMED_ANSWERS = (
    "The source does not say how it scores documents. llama.cpp takes the probability of yes against no, as for its "
    "family's rerankers. A model that was trained otherwise needs its answer's logprobs instead of /rerank."
)


def scoring_head(inventory: Inventory, source: Source) -> Additions:
    """Return the scoring head if the source is a reranker, or a note on why llama.cpp cannot rank with it."""
    origin = read_origin(source.store)
    task = origin.metadata.get("pipeline_tag")
    if task != RANKING_TASK and (task or "reranker" not in origin.full_title.lower()):
        return Additions()
    if not cast(GgufBinding, inventory.binding).rerank_prompt:
        return Additions(notes=(f"{_NO_HEAD} It has no scoring head for this family.",))
    roles = {weight.role: weight for weight in inventory.weights}
    head, files = roles.get(Role.HEAD) or roles[Role.EMBEDDING], inventory.side_files()
    configs = (file for file in files if matches(file, "*_*/config.json"))
    stated = next((file for file in configs if _ANSWER_KEYS[0] in read_object(files, file)), None)
    count = head.shape[0]
    try:
        rows = _stated_rows(files, stated, count) if stated else _yes_and_no_rows(inventory, files, count)
    except CannotRunError as error:
        return Additions(notes=(f"{_NO_HEAD} {error}",))
    pieces = tuple(head.source_rows(row, row + 1) for row in rows)
    weight = Weight(SCORING_HEAD, SCORING_HEAD, Part.TEXT, (len(rows), head.columns), "F32", pieces)
    return Additions((weight,), () if stated else (_ASSUMED_ANSWERS,))


def _stated_rows(files: Mapping[str, bytes], file: str, count: int) -> list[int]:
    """Return the head's rows for the two answers that `file` names. The head has `count` rows."""
    rows = [read_object(files, file).get(key) for key in _ANSWER_KEYS]
    if rows[1] is None:
        raise CannotRunError(f"It compares two answers, and {file} names only one.")
    if not all(type(row) is int and 0 <= row < count for row in rows):
        raise InputError(f"{file} names a token that the model lacks. Restore that file from the model's repo.")
    return cast(list[int], rows)


def _yes_and_no_rows(inventory: Inventory, files: Mapping[str, bytes], count: int) -> list[int]:
    """Return the head's rows for "yes" and "no". The head has `count` rows."""
    ids = read_vocabulary(files, inventory.checkpoint).ids_below(count)
    if not all(answer in ids for answer in _ANSWERS):
        raise CannotRunError("The source does not say how it scores documents, and has no tokens for yes and no.")
    return [ids[answer] for answer in _ANSWERS]


def ranking_keys(
    inventory: Inventory, files: Mapping[str, bytes], tokenizer: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the family's keys, without their prefix, and the tokenizer's keys that a scoring head needs."""
    if all(weight.id != SCORING_HEAD for weight in inventory.weights):
        return {}, {}
    prompt = _own_prompt(files, tokenizer) or cast(GgufBinding, inventory.binding).rerank_prompt
    names = list(dict.fromkeys([*tokenizer.get(f"{_TEMPLATE}s", ()), "rerank"]))
    family_keys = {"pooling_type": RANK_POOLING, "classifier.output_labels": list(_ANSWERS)}
    return family_keys, {f"{_TEMPLATE}.rerank": prompt, f"{_TEMPLATE}s": names}


def _own_prompt(files: Mapping[str, bytes], tokenizer: Mapping[str, Any]) -> str | None:
    """Return the prompt that sentence-transformers makes with the source's template, if the template has both roles."""
    settings = read_object(files, "config_sentence_transformers.json")
    prompts, default = settings.get("prompts"), settings.get("default_prompt_name")
    instruction = prompts.get(default) if isinstance(prompts, dict) and isinstance(default, str) else None
    messages = [{"role": "system", "content": instruction}] if instruction else []
    messages += [{"role": role, "content": f"{{{role}}}"} for role in _ROLES]
    for name in (".rerank", ".reranker", ""):
        template = tokenizer.get(_TEMPLATE + name, "")
        if all(role in template for role in _ROLES):
            ((prompt, _),) = render_chats(template, [Chat({"messages": messages, "add_generation_prompt": True})])
            if prompt and all(f"{{{role}}}" in prompt for role in _ROLES):
                return prompt
    return None
