"""Reads a tokenizer for GGUF, from tokenizer.json or a tiktoken file: its tokens, merges and pre-tokenizer."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hubquant.errors import CannotRunError, InputError
from hubquant.json_text import read_object
from hubquant.model.entries import Checkpoint

TOKENIZER, _TIKTOKEN = "tokenizer.json", "tiktoken.model"
SPACE = "\u2581"  # SentencePiece's symbol for a space.
# For these families transformers follows tokenizer.json, whatever class tokenizer_config.json names.
_LOADED_AS_SAVED = ("mistral", "ministral", "mixtral", "phi3", "granite", "olmo", "minimax")
_NEVER_MERGED = -1e9
# Byte-level tokens spell each byte as one character. Unprintable bytes get the code points from 256 up, in order.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE = {byte: 256 + number for number, byte in enumerate(sorted({*range(256)} - _PRINTABLE))}


class AddedToken(msgspec.Struct):
    """A token that is matched in the text before the rest is tokenized, with transformers' flags."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _ModelJson(msgspec.Struct):
    type: str = "BPE"
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False
    unk_token: str | None = None


class _TokenizerJson(msgspec.Struct):
    model: _ModelJson
    added_tokens: list[AddedToken] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens, and what llama.cpp needs to know to apply them."""

    ids: Mapping[str, int]
    added: Sequence[AddedToken]
    keys: Mapping[str, Any]  # The keys under `tokenizer.ggml.` that say how text is cut up.
    scores: Mapping[str, float] | None = None  # By token. Only a SentencePiece tokenizer has them.
    unknown: str | None = None
    # The special tokens that are put around a text, with None for the text. Empty if the tokenizer does not say.
    template: Sequence[str | None] = field(default_factory=list)
    spaces_only_start: bool = False  # True if a space is put before the whole text, and none after a special token.
    merges: Sequence[str | tuple[str, str]] = ()  # A SentencePiece tokenizer's merges, for Ollama.

    def ids_below(self, rows: int) -> dict[str, int]:
        """Return the id of each token, ordinary or added, that has a row in an embedding of this size."""
        ids = {**self.ids, **{token.content: token.id for token in self.added}}
        return {text: id for text, id in ids.items() if 0 <= id < rows}


def read_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the tokenizer's settings. tokenizer_config.json wins over special_tokens_map.json."""
    given = {key: value for key, value in read_object(files, "tokenizer_config.json").items() if value is not None}
    return read_object(files, "special_tokens_map.json") | given


def read_vocabulary(files: Mapping[str, bytes], checkpoint: Checkpoint) -> Vocabulary:
    """Read the tokenizer from the source's files."""
    settings, model_type = read_settings(files), str(checkpoint.config["model_type"])
    if TOKENIZER not in files and _TIKTOKEN not in files:
        raise CannotRunError(
            f"A GGUF file holds its tokenizer, and the source has no {TOKENIZER}. Copy that from the base model, or "
            "load and save the tokenizer with transformers."
        )
    try:
        listed = settings.get("added_tokens_decoder") or {}
        added = [msgspec.convert({**token, "id": int(token_id)}, AddedToken) for token_id, token in listed.items()]
        # Older releases list added tokens in a separate file, without their flags.
        older = {} if listed else read_object(files, "added_tokens.json")
        without_flags = [AddedToken(int(token_id), content) for content, token_id in older.items()]
        if TOKENIZER in files:
            tokenizer = msgspec.json.decode(files[TOKENIZER], type=_TokenizerJson)
            overrides = settings if _is_rebuilt(settings, model_type) else None
            return _from_json(tokenizer, [*without_flags, *tokenizer.added_tokens, *added], overrides)
        return _from_tiktoken(files, [*without_flags, *added])
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"The tokenizer's files are damaged ({error!r:.200}). Download them again.") from error


def _is_rebuilt(settings: Mapping[str, Any], model_type: str) -> bool:
    """Return whether transformers treats spaces by `legacy` and `add_prefix_space`, ignoring tokenizer.json."""
    is_llama_class = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    return is_llama_class and not model_type.startswith(_LOADED_AS_SAVED)


def _from_json(
    tokenizer: _TokenizerJson, listed: Sequence[AddedToken], overrides: Mapping[str, Any] | None
) -> Vocabulary:
    """Read tokenizer.json. If several `listed` tokens share an id, the last one wins.

    `overrides` is tokenizer_config.json, if that decides how spaces are treated.
    """
    model = tokenizer.model
    added = list({token.id: token for token in listed}.values())
    if model.type != "BPE" or not isinstance(model.vocab, dict):
        raise CannotRunError(
            f"The tokenizer is of the kind {model.type:.40}, and only BPE is written to GGUF. Use another --format."
        )
    template = list(_template(tokenizer.post_processor))
    steps = _flatten_steps(tokenizer.pre_tokenizer, "pretokenizers")
    if model.byte_fallback and not any(step["type"] == "ByteLevel" for step in steps):
        adds_space = _adds_space(tokenizer)
        only_first = any(step.get("prepend_scheme") == "first" for step in steps)
        if overrides is not None:
            adds_space = bool(overrides.get("add_prefix_space", adds_space))
            only_first = not overrides.get("legacy")
        keys = {"model": "llama", "pre": "default", "add_space_prefix": adds_space}
        return Vocabulary(
            model.vocab, added, keys, _scores(model), model.unk_token, template, adds_space and only_first, model.merges
        )
    rule = _pre_tokenizer_name(tokenizer.normalizer, tokenizer.pre_tokenizer, model.ignore_merges)
    keys = {"model": "gpt2", "pre": rule, "merges": spelled_merges(model.merges)}
    return Vocabulary(model.vocab, added, keys, template=template)


def spelled_merges(merges: Sequence[str | tuple[str, str]]) -> list[str]:
    """Return each merge as its two tokens with a space between them, which is how GGUF stores it."""
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


def _adds_space(tokenizer: _TokenizerJson) -> bool:
    """Return whether a space is put before a text. Refuse steps that SentencePiece does not have."""
    adds_space = False
    for step in (
        *_flatten_steps(tokenizer.normalizer, "normalizers"),
        *_flatten_steps(tokenizer.pre_tokenizer, "pretokenizers"),
    ):
        match step:
            case {"type": "Prepend"} if step["prepend"] == SPACE:
                adds_space = True
            case {"type": "Metaspace"}:
                adds_space |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass  # Once the spaces are replaced, there is none to split at.
            case _:
                raise _unsupported(f"it has a step of the type {step['type']}")
    return adds_space


def _scores(model: _ModelJson) -> dict[str, float]:
    """Give earlier merges higher scores, because llama.cpp first makes the token with the highest score."""
    scores = dict.fromkeys(model.vocab, _NEVER_MERGED)
    for rank, merge in reversed(list(enumerate(model.merges))):
        scores[merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)] = -float(rank)
    return scores


def _template(post_processor: Any) -> Iterator[str | None]:
    """Yield the special tokens that are put around a text, with None for the text."""
    for step in _flatten_steps(post_processor, "processors"):
        if step["type"] == "TemplateProcessing":
            yield from (part["SpecialToken"]["id"] if "SpecialToken" in part else None for part in step["single"])


def _from_tiktoken(files: Mapping[str, bytes], added: Sequence[AddedToken]) -> Vocabulary:
    """Read a tiktoken file. It lists no merges, so every split of a token into two tokens becomes a merge."""
    rule = _pre_tokenizer_in_code(files)
    lines = (line.split() for line in files[_TIKTOKEN].splitlines() if line.strip())
    ids = {base64.b64decode(token).decode("latin-1").translate(_UNPRINTABLE): int(rank) for token, rank in lines}
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return Vocabulary(ids, added, {"model": "gpt2", "pre": rule, "merges": merges})


# Recognising the pre-tokenizer: the regexes by which a byte-level tokenizer splits text into words. llama.cpp has
# these built in, by name. hubquant compares the regexes themselves, so it also recognises a fine-tune that adds tokens.

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES
)


def _word_pattern(digits: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_word_pattern(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# Each pre-tokenizer's regexes, by its name in `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": (_GPT2,),
    "smollm": (_DIGIT, _GPT2),
    "llama-bpe": (_word_pattern(_THREE_DIGITS),),
    "qwen2": (_word_pattern(_DIGIT),),
    "qwen35": (rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",),
    "deepseek-v3": (_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_WORDS),
    "gpt-4o": (_cased_word_pattern(f"{_CONTRACTIONS}?", _THREE_DIGITS),),
    "tekken": (_cased_word_pattern("", _DIGIT),),
    "seed-coder": (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}",),
}
# Other names for the same regexes. Under these names, llama.cpp applies the merges even to a word that is a token.
_ALWAYS_MERGING = {"llama-bpe": "dbrx"}
_KIMI_PATTERNS = (rb"[\p{Han}]+", rb"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", rb"\p{N}{1,3}")


def _flatten_steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """Return a stage of tokenizer.json as a flat list of steps. A sequence has its steps under `key`."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage[key] for step in _flatten_steps(inner, key)]


def _pre_tokenizer_name(normalizer: Any, pre_tokenizer: Any, ignores_merges: bool) -> str:
    """Return llama.cpp's name for the pre-tokenizer in tokenizer.json, or refuse one that llama.cpp lacks."""
    # llama.cpp does not normalise. That does not matter for NFC, because nearly all text is in that form.
    if changes := [step["type"] for step in _flatten_steps(normalizer, "normalizers") if step["type"] != "NFC"]:
        raise _unsupported(f"it changes the text first ({changes[0]})")
    patterns = tuple(
        pattern for step in _flatten_steps(pre_tokenizer, "pretokenizers") for pattern in _step_patterns(step)
    )
    if not (name := next((name for name, known in PRE_TOKENIZERS.items() if known == patterns), None)):
        raise _unsupported(
            f"it splits by {', then by '.join(patterns)[:300]}" if patterns else "it does not split at all"
        )
    return name if ignores_merges else _ALWAYS_MERGING.get(name, name)


def _pre_tokenizer_in_code(files: Mapping[str, bytes]) -> str:
    """Name a tiktoken model's pre-tokenizer. Its regex is in the repo's code, which is searched and never run."""
    for file, code in files.items():
        if file.endswith(".py") and all(pattern in code for pattern in _KIMI_PATTERNS):
            return "kimi-k2"
    raise _unsupported("its pattern is in the repo's code, and is not Kimi K2's")


def _unsupported(reason: str) -> CannotRunError:
    return CannotRunError(
        f"llama.cpp has no splitting rule like this tokenizer's: {reason}. With another, the model would load and read "
        "text wrongly. Use another --format."
    )


def _step_patterns(step: Mapping[str, Any]) -> Iterator[str]:
    """Yield the regex by which a step of the pre-tokenizer splits text, if it has one."""
    match step:
        case {"type": "ByteLevel"} if step.get("add_prefix_space"):
            raise _unsupported("it puts a space before the text")
        case {"type": "ByteLevel"}:
            if step.get("use_regex", True):
                yield _GPT2
        case {"type": "Digits", "individual_digits": True}:
            yield _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_matches(step):
            yield pattern.replace("\r", r"\r").replace("\n", r"\n")
        case _:
            raise _unsupported(f"it has a step of the type {step['type']}")


def _keeps_matches(step: Mapping[str, Any]) -> bool:
    """Return whether a Split step makes each match a word.

    An inverted `Removed` drops the text between matches, but the known regexes that come with it match all text.
    """
    return bool(step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"]))
