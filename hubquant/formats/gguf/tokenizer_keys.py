"""The tokenizer's keys in a GGUF header: the tokens, the special and stop tokens, and the chat templates."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from hubquant.checkpoints.generation_config import TOKEN_IDS, parse_numbers
from hubquant.errors import CannotRunError
from hubquant.formats.gguf.tokenizer_reading import SPACE, Vocabulary, read_settings, read_vocabulary, spelled_merges
from hubquant.json_text import decode_text, read_object
from hubquant.model.binding import Difference, GgufBinding
from hubquant.model.entries import Checkpoint
from hubquant.records.files import CONFIG, GENERATION_CONFIG
from hubquant.text import abbreviate

# The values of `tokenizer.ggml.token_type`.
_NORMAL, _UNKNOWN, CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_TEMPLATE_FILE = re.compile(r"chat_template\.jinja|additional_chat_templates/(\w+)\.jinja", re.ASCII)
# llama.cpp drops the spaces after special tokens if a model's name matches `_STRIPPING_NAME`.
# The vocabulary must then have all of `_STRIPPING_TOKENS`.
_STRIPPING_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_STRIPPING_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_NEVER_STRIPPED = _STRIPPING_TOKENS - {"</s>"}
_NO_FIRST_SPACE = (
    "This tokenizer puts a space before the whole text, and none after special tokens. llama.cpp puts both or neither, "
    "and this file asks for neither. A prompt that does not begin with a special token lacks its first space, so "
    "begin such a prompt with a space."
)
_EXTRA_SPACES = (
    "This tokenizer puts a space only before the whole text. llama.cpp also puts one after special tokens in a prompt."
)


def tokenizer_keys(
    files: Mapping[str, bytes], checkpoint: Checkpoint, rows: int, name: str, binding: GgufBinding
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the tokenizer's keys, and notes on what llama.cpp will read differently from transformers.

    The list of tokens is cut or padded to `rows`, the number of the embedding's rows. `name` is the model's name.
    """
    settings = read_settings(files)
    vocabulary = read_vocabulary(files, checkpoint)
    texts, types = _token_list(vocabulary, rows, binding.visible_tokens)
    keys = {**vocabulary.keys, "tokens": texts, "token_type": types}
    if vocabulary.scores:
        keys["scores"] = [vocabulary.scores.get(text, 0.0) for text in texts]
    if vocabulary.merges and binding.needs_merges:
        keys["merges"] = spelled_merges(vocabulary.merges)
    ids = vocabulary.ids_below(rows)
    configs = [parse_numbers(config, CONFIG, TOKEN_IDS) for config in (checkpoint.config, checkpoint.text_config)]
    configs.insert(0, read_object(files, GENERATION_CONFIG))
    special, missed_stops = _special_keys(vocabulary, ids, settings, configs, rows)
    keys |= special
    strips = ids.keys() >= _STRIPPING_TOKENS and any(token.rstrip and token.special for token in vocabulary.added)
    templates = _template_keys(files, settings)
    notes = [*missed_stops, *_notes_on_token_flags(vocabulary, settings, strips, binding.has_stripping_tokens)]
    if vocabulary.spaces_only_start:
        # llama.cpp puts a space both at the start and after special tokens, or at neither. A chat has many special
        # tokens, so a chat model gets neither.
        # The note only warns, because Llama 2's and Mistral's releases have such a tokenizer.
        keys["add_space_prefix"] = not templates
        notes.append(_NO_FIRST_SPACE if templates else _EXTRA_SPACES)
    prefixed = {
        "general.name": _model_name(name, strips),
        **{f"tokenizer.ggml.{key}": value for key, value in keys.items()},
        **templates,
    }
    return prefixed, tuple(notes)


def template_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the special tokens that a chat template gets as variables, such as `bos_token`."""
    settings = read_settings(files)
    kinds = (key.removesuffix("_token") for key in settings if key.endswith("_token"))
    return {f"{kind}_token": text for kind in kinds if (text := _named_token(settings, kind))}


def _notes_on_token_flags(
    vocabulary: Vocabulary, settings: Mapping[str, Any], strips: bool, only_warns: bool
) -> Iterator[str]:
    """Yield notes on the flags lstrip, rstrip and single_word of added tokens, which GGUF cannot store.

    `strips` says that llama.cpp will drop the spaces after added tokens. Give `only_warns` if the family's own releases
    have these flags, so that a note is not a `Difference`.
    """
    not_in_text = {_named_token(settings, kind) for kind in ("pad", "mask")}
    not_in_text -= {_named_token(settings, kind) for kind in ("bos", "eos")}
    added = [token for token in vocabulary.added if token.content not in not_in_text]
    stripped = {token.content for token in added} - _NEVER_STRIPPED if strips else set()
    marked = [
        token.content
        for token in added
        if token.lstrip or token.single_word or (token.rstrip and token.content not in stripped)
    ]
    if marked:
        note = (
            f"GGUF cannot mark tokens as lstrip, rstrip or single_word ({abbreviate(marked)}), so llama.cpp may "
            "cut the text next to them into other tokens than transformers does."
        )
        yield note if only_warns else Difference(note)
    if unmarked := [token.content for token in added if token.content in stripped and not token.rstrip]:
        note = f"llama.cpp drops the spaces after all added tokens or none, so also after {abbreviate(unmarked)}."
        yield note if only_warns and _STRIPPING_TOKENS.issuperset(unmarked) else Difference(note)


def _named_token(settings: Mapping[str, Any], kind: str) -> str | None:
    """Return the text of the tokenizer's token of a kind such as `eos`, if the settings name one."""
    token = settings.get(f"{kind}_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _token_list(vocabulary: Vocabulary, rows: int, visible: Collection[str]) -> tuple[list[str], list[int]]:
    """Return the token and its type for each row of the embedding. llama.cpp refuses a token that comes twice."""
    is_sentencepiece = vocabulary.scores is not None
    id_and_type: dict[str, tuple[int, int]] = {}
    for text, id in vocabulary.ids.items():
        id_and_type[text] = id, _BYTE if is_sentencepiece and _BYTE_TOKEN.fullmatch(text) else _NORMAL
    for token in vocabulary.added:
        id_and_type.pop(token.content, None)
        if token.special and token.content not in visible:
            id_and_type[token.content] = token.id, _UNKNOWN if token.content == vocabulary.unknown else CONTROL
        else:  # llama.cpp looks for a user-defined token in the text as the user has typed it, with real spaces.
            text = token.content.replace(SPACE, " ") if is_sentencepiece else token.content
            id_and_type[text] = token.id, _USER_DEFINED
    texts, types = [f"[PAD{id}]" for id in range(rows)], [_UNUSED] * rows
    for text, (id, kind) in id_and_type.items():
        if 0 <= id < rows:
            texts[id], types[id] = text, kind
    return texts, types


def _special_keys(
    vocabulary: Vocabulary,
    ids: Mapping[str, int],
    settings: Mapping[str, Any],
    configs: Collection[Mapping[str, Any]],
    rows: int,
) -> tuple[dict[str, Any], list[Difference]]:
    """Return the keys that name special tokens, and the differences in where llama.cpp ends an answer."""

    def ids_of(kind: str) -> Iterator[int]:
        """Yield the ids that the tokenizer, and then the configs, give for this kind of token."""
        if (text := _named_token(settings, kind)) and text in ids:
            yield ids[text]
        for given in (config.get(f"{kind}_token_id") for config in configs):
            listed = given if isinstance(given, list) else [given]
            yield from (id for id in listed if type(id) is int and 0 <= id < rows)

    template = vocabulary.template or [None]
    before, after = template[: template.index(None)], template[template.index(None) + 1 :]
    if len(before) > 1 or len(after) > 1 or not {*before, *after} <= ids.keys():
        raise CannotRunError(
            "The tokenizer puts other tokens around a text than llama.cpp can: one before it, and one after. Use "
            "another --format."
        )
    bos_ids = [*(ids[str(token)] for token in before), *ids_of("bos")]
    eos_ids = list(dict.fromkeys([*(ids[str(token)] for token in after), *ids_of("eos")]))
    if not eos_ids:
        raise CannotRunError(
            "The source names no token that ends a text, so llama.cpp would stop at an ordinary one. Set eos_token in "
            "tokenizer_config.json, and give the embedding a row for it."
        )
    keys, missed_stops = _stop_keys(eos_ids, ids)
    if len(eos_ids) > 1:  # Ollama's own engine reads this list, and not llama.cpp's keys for further end tokens.
        keys["eos_token_ids"] = eos_ids
    for key, candidates in (("bos", bos_ids), ("unknown", [*ids_of("unk")]), ("padding", [*ids_of("pad")])):
        if candidates:
            keys[f"{key}_token_id"] = candidates[0]
    keys["add_bos_token"] = bool(before if vocabulary.template else bos_ids and settings.get("add_bos_token"))
    keys["add_eos_token"] = bool(after if vocabulary.template else eos_ids and settings.get("add_eos_token"))
    return keys, missed_stops


def _model_name(name: str, strips: bool) -> str:
    """Return a `general.name` that llama.cpp takes for Phi-3's if, and only if, it should strip spaces."""
    if not strips:
        return _STRIPPING_NAME.sub(r"\1 \2", name)
    return name if _STRIPPING_NAME.search(name) else f"{name} (Phi-3)"


def _template_keys(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of the chat templates. As in transformers, the .jinja files win over the configs."""
    given = settings.get("chat_template") or read_object(files, "chat_template.json").get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    templates = {str(entry.get("name")): entry.get("template") for entry in listed if isinstance(entry, dict)}
    for file, data in files.items():
        if match := _TEMPLATE_FILE.fullmatch(file):
            templates[match[1] or "default"] = re.sub(r"\r\n?", "\n", decode_text(data))
    templates = {name: text for name, text in templates.items() if text and isinstance(text, str)}
    keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in templates.items()}
    others = [name for name in templates if name != "default"]
    return {**keys, "tokenizer.chat_templates": others} if others else keys


# Stop tokens. A GGUF file has only a few keys for the tokens that end an answer.

_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# llama.cpp also stops at the padding token of fill-in-the-middle, for which it has no other use.
_SPARE_STOP_KEY = "fim_pad_token_id"
# llama.cpp stops at these tokens even if no key names them.
BUILT_IN_STOP_TOKENS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# If the vocabulary has all tokens of one of these tuples, llama.cpp never stops at the first, whatever the keys say.
_OVERRULED_STOPS = (
    ("<|end|>", "<|return|>", "<|call|>"),
    ("<|end|>", "<|calls|>", "<|flush|>"),
    ("</s>", "<|tool_response>"),
)


def _stop_keys(stops: Sequence[int], ids: Mapping[str, int]) -> tuple[dict[str, Any], list[Difference]]:
    """Return the keys for the `stops`, and a difference if llama.cpp would go on after one of them.

    `ids` has the id of each token of the vocabulary.
    """
    known = {ids[name] for name in BUILT_IN_STOP_TOKENS if name in ids}
    first, *others = stops  # Templates print the first stop token as `eos_token`, so it stays first.
    if not known.issuperset(stops[len(_STOP_KEYS) :]):
        others.sort(key=known.__contains__)  # The keys go first to tokens that llama.cpp does not know by name.
    keys = dict(zip(_STOP_KEYS, (first, *others), strict=False))
    missed = [id for id in stops if id not in known and id not in keys.values()]
    if missed:
        keys[_SPARE_STOP_KEY] = missed.pop(0)
    missed += [ids[names[0]] for names in _OVERRULED_STOPS if ids.keys() >= {*names} and ids[names[0]] in stops]
    if not missed:
        return keys, []
    names = {id: text for text, id in ids.items() if id in missed}
    tokens = abbreviate(names.get(id, id) for id in dict.fromkeys(missed))
    return keys, [Difference(f"llama.cpp would not end an answer at {tokens}, which the source lists as an end token.")]
