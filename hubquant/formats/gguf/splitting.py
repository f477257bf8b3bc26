"""Names the rule by which a byte-level tokenizer splits text into words. llama.cpp has such rules built in.

A rule is known by its patterns, and not by its vocabulary, so a fine-tune that adds tokens has its base's rule.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hubquant.errors import CannotRunError

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES
)


def _by_words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


RULES = {
    "gpt-2": (_GPT2,),
    "smollm": (_DIGIT, _GPT2),
    "llama-bpe": (_by_words(_THREE_DIGITS),),
    "qwen2": (_by_words(_DIGIT),),
    "qwen35": (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",),
    "deepseek-v3": (_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_WORDS),
    "gpt-4o": (_by_case(f"{_ENDINGS}?", _THREE_DIGITS),),
    "tekken": (_by_case("", _DIGIT),),
}
_ALWAYS_MERGING = {"llama-bpe": "dbrx"}  # The same rule, in which a word that is a token is merged like any other.
_KIMI_PATTERNS = (rb"[\p{Han}]+", rb"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", rb"\p{N}{1,3}")


def steps_of(stage: Any, key: str) -> list[dict[str, Any]]:
    """A stage of tokenizer.json as a flat list of its steps. A sequence has them under `key`."""
    if not stage:
        return []
    return [step for each in stage[key] for step in steps_of(each, key)] if stage["type"] == "Sequence" else [stage]


def rule_name(normalizer: Any, pre_tokenizer: Any, ignores_merges: bool) -> str:
    # llama.cpp does not normalise. That is of no account for NFC, since nearly all text is in that form.
    if changes := [step["type"] for step in steps_of(normalizer, "normalizers") if step["type"] != "NFC"]:
        raise lacking(f"it changes the text first ({changes[0]})")
    patterns = tuple(pattern for step in steps_of(pre_tokenizer, "pretokenizers") for pattern in _patterns(step))
    if not (name := next((name for name, known in RULES.items() if known == patterns), None)):
        raise lacking(f"it splits by {', then by '.join(patterns)[:300]}" if patterns else "it does not split at all")
    return name if ignores_merges else _ALWAYS_MERGING.get(name, name)


def rule_in_code(files: Mapping[str, bytes]) -> str:
    """A tiktoken file has no pattern. That lies in the repo's code, which is searched as text, and never run."""
    for file, code in files.items():
        if file.endswith(".py") and all(pattern in code for pattern in _KIMI_PATTERNS):
            return "kimi-k2"
    raise lacking("its pattern is in the repo's code, and is not Kimi K2's")


def lacking(reason: str) -> CannotRunError:
    return CannotRunError(
        f"llama.cpp has no splitting rule like this tokenizer's: {reason}. With another, the model would load and read "
        "text wrongly. Use another --format."
    )


def _patterns(step: Mapping[str, Any]) -> Iterator[str]:
    match step:
        case {"type": "ByteLevel"} if step.get("add_prefix_space"):
            raise lacking("it puts a space before the text")
        case {"type": "ByteLevel"}:
            if step.get("use_regex", True):
                yield _GPT2
        case {"type": "Digits", "individual_digits": True}:
            yield _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_matches(step):
            yield pattern.replace("\r", r"\r").replace("\n", r"\n")
        case _:
            raise lacking(f"it has a step of the type {step['type']}")


def _keeps_matches(step: Mapping[str, Any]) -> bool:
    """Each known pattern of the second kind matches all text, so removing the rest removes nothing."""
    return bool(step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"]))
