"""Makes the record of a file's prompt format, and decides whether the card may say that Ollama runs the file."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from hubquant.formats.gguf.tokenizer_keys import CONTROL
from hubquant.model.binding import OllamaSupport
from hubquant.records.chat import ChatRecord

# A template with one of these words may do more than plain turns. After a false alarm, the Hub translates it.
_FEATURES = re.compile(r"tool|function|document|think|reason|image|audio|video", re.IGNORECASE)


def pre_tokenizer_of(keys: Mapping[str, Any]) -> str:
    """Return the name of a header's pre-tokenizer, or "" if its tokenizer has no merges that this could affect."""
    return "" if keys.get("tokenizer.ggml.merges") == [] else str(keys["tokenizer.ggml.pre"])


def chat_recorder(
    keys: Mapping[str, Any], tokens: Mapping[str, str], sampling: Mapping[str, float], support: OllamaSupport
) -> Callable[[], ChatRecord]:
    """Return a function that makes the record from a header's keys. It renders the template, so `plan` never calls it.

    `tokens` has the template's special tokens, such as `bos_token`.
    """
    vocabulary, prefix = keys["tokenizer.ggml.tokens"], "tokenizer.ggml."
    stop_ids = keys.get(f"{prefix}eos_token_ids") or [keys[f"{prefix}eos_token_id"]]
    template = keys.get("tokenizer.chat_template", "")
    record = ChatRecord(
        is_plain=not _FEATURES.search(template) and "tokenizer.chat_templates" not in keys,
        stops=[vocabulary[id] for id in stop_ids],
        sampling=dict(sampling),
        ollama_obstacle=support.obstacle,
        needs_later_ollama=support.needs_later_version,
        ollama_caveat=support.caveat,
    )
    if keys[f"{prefix}add_eos_token"]:
        record = _with_obstacle(record, "it would put the end token after each prompt")
    start = vocabulary[keys[f"{prefix}bos_token_id"]] if keys[f"{prefix}add_bos_token"] else ""
    special = [text for text, type in zip(vocabulary, keys[f"{prefix}token_type"], strict=True) if type == CONTROL]
    return partial(_with_turns, record, template, tokens, start, special)


def _with_turns(
    record: ChatRecord, template: str, tokens: Mapping[str, str], start: str, special: Sequence[str]
) -> ChatRecord:
    """Add the template's turns to the record. `start` is the token that runtimes put before a prompt, if any."""
    from hubquant.formats.gguf.chat_turns import learn_turns, without_start  # `plan` does not need this.

    if not template:
        return record
    prompt, turns = learn_turns(template, tokens)
    record = replace(record, prompt=prompt)
    if not turns:
        obstacle = "it cannot read the chat template, and a Modelfile would give other prompts"
        return _with_obstacle(record, obstacle, needs_later_ollama=True)
    if not (turns := without_start(turns, start)):
        return _with_obstacle(record, "it would put a start token before each prompt, and the chat template puts none")
    # A fine-tune or a mended template often ends answers with a token that the source does not list as an end token.
    ends = [text for text in special if text.strip() and turns.after_answer.lstrip().startswith(text)]
    stops = list(dict.fromkeys([*record.stops, *ends]))
    return record if record.ollama_obstacle else replace(record, turns=turns, stops=stops)


def _with_obstacle(record: ChatRecord, obstacle: str, needs_later_ollama: bool = False) -> ChatRecord:
    if record.ollama_obstacle:
        return record
    return replace(record, ollama_obstacle=obstacle, needs_later_ollama=needs_later_ollama)
