"""Learns a chat template's turns for Ollama, which cannot read Jinja.

The template is not translated. It is rendered with markers for messages, and the texts between the markers are taken.
These texts are accepted only if they reproduce the template's own prompts for other chats.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import cycle

from msgspec.structs import replace

from hubquant.checkpoints.chat_rendering import TODAY, Chat, render_chats
from hubquant.records.chat import DATE_LETTERS, DATE_MARK, Role, Turns

_Texts = tuple[str, ...]  # A system message or "", and then the user's and the assistant's messages in turn.
_MARKER = re.compile("\ue001")
_MARK, _PADDED = _MARKER.pattern, f"\t{_MARKER.pattern}\t"
_THOUGHT = "<think>Hm.</think>"
_PROBES = {
    "one turn": ("", _MARK),
    "system": (_MARK, _MARK),
    "two turns": ("", _MARK, _MARK, _MARK),
    "thought": ("", _MARK, _THOUGHT + _MARK, _MARK),
    "padded system": (_PADDED, _MARK, _MARK, _MARK),
    "padded user": ("", _PADDED, _MARK, _PADDED),
    "padded assistant": ("", _MARK, _PADDED, _MARK),
}
_ROLES: tuple[Role, ...] = ("system", "user", "assistant")
_MESSAGES = (
    *(' Is "5 < 7"?\n', "\nYes:\n\n- größer & 大 ", "Why?", f"{_THOUGHT}It is.", "Show\r\nme {{ it }}"),
    *("```py\nprint(5 < 7)\n```\n", "Thanks. " * 200, "Welcome.", "Bye\n\n"),
)
_SAMPLES = [(system, *_MESSAGES[:count]) for system in ("", " Be brief.\n\nBe kind.\n") for count in (1, 3, 7, 9)]
_EXAMPLES = (("{system_prompt}", "{prompt}"), ("", "{prompt}"))
_DATE = re.compile(rf"{DATE_MARK}-?\w([ ,./-]*{DATE_MARK}-?\w)*")
_LONGEST_EXAMPLE = 3000


def learn_turns(template: str, tokens: Mapping[str, str]) -> tuple[str, Turns | None]:
    """Return an example prompt, and the turns if they reproduce the template. `tokens` has the special tokens."""
    marked = [_chat(texts, tokens) for texts in (*_PROBES.values(), *_EXAMPLES)]
    marked.append(_chat(_PROBES["one turn"], {**tokens, "enable_thinking": False}))
    chats = [chat._replace(date_mark=DATE_MARK) for chat in marked] + [_chat(texts, tokens) for texts in _SAMPLES]
    prompts = (rendering.prompt for rendering in render_chats(template, chats))
    probes = {name: next(prompts) or "" for name in _PROBES}
    examples = [next(prompts) or "" for _ in _EXAMPLES]
    without_thinking, expected = next(prompts) or "", list(prompts)
    # A template that takes a message only as a list of parts may print nothing for a plain string.
    usable = (each for each in examples if "{prompt}" in each and len(each) <= _LONGEST_EXAMPLE)
    example = _DATE.sub("{date}", next(usable, ""))
    samples = list(zip(_SAMPLES, expected, strict=True))
    if not probes["system"]:  # The template refuses a system message. llama.cpp then puts it before the user's.
        probes["system"] = probes["one turn"].replace(_MARK, f"{_MARK}\n\n{_MARK}")
        samples = [(texts, prompt) for texts, prompt in samples if prompt is not None or not texts[0]]
    candidates = _candidates(probes, without_thinking)
    verified = (turns for turns in candidates if all(_prompt(turns, texts) == prompt for texts, prompt in samples))
    return example, next(verified, None)


def without_start(turns: Turns, token: str) -> Turns | None:
    """Return the turns for a runtime that itself puts `token` before a prompt, or None if the source does not."""
    fields = ["opening"] if turns.system_is_last else ["opening", "before_system"]
    texts = {field: getattr(turns, field) for field in fields}
    if not all(text.startswith(token) for text in texts.values()):
        return None
    return replace(turns, **{field: text.removeprefix(token) for field, text in texts.items()})


def _chat(texts: _Texts, variables: Mapping[str, object]) -> Chat:
    messages = [{"role": role, "content": text} for role, text in _with_roles(texts) if text]
    # transformers always passes the last two, and some templates only ask whether they are none.
    return Chat({**variables, "messages": messages, "add_generation_prompt": True, "tools": None, "documents": None})


def _with_roles(texts: _Texts) -> list[tuple[Role, str]]:
    return [(_ROLES[0], texts[0]), *zip(cycle(_ROLES[1:]), texts[1:], strict=False)]


def _candidates(probes: Mapping[str, str], without_thinking: str) -> Iterator[Turns]:
    """Yield the turns that the probes suggest: with the system message first, and with it in the last turn."""
    match _MARKER.split(probes["two turns"]), _MARKER.split(probes["system"]):
        case [opening, before_answer, after_answer, ending], [before_system, after_system, _]:
            first, _, other_ending = without_thinking.partition(_MARK)
            turns = Turns(
                opening=opening,
                before_answer=before_answer,
                after_answer=after_answer,
                ending=ending,
                before_system=before_system,
                after_system=after_system,
                trimmed=[role for role in _ROLES if _PADDED not in probes[f"padded {role}"]],
                drops_thinking=probes["thought"] == probes["two turns"],
                ending_without_thinking=other_ending if first == opening and other_ending != ending else None,
            )
            yield turns
            yield replace(turns, system_is_last=True, before_system=before_system.removeprefix(opening))


def _prompt(turns: Turns, texts: _Texts) -> str:
    """Return the prompt that Ollama will make with these turns. Ollama removes thoughts if the turns drop them."""
    texts = tuple(text.removeprefix(_THOUGHT) if turns.drops_thinking else text for text in texts)
    system, *messages = (text.strip() if role in turns.trimmed else text for role, text in _with_roles(texts))
    system, opening = system and turns.before_system + system + turns.after_system, turns.opening
    if turns.system_is_last:
        messages[-1] = system + messages[-1]
    elif system:
        opening = system
    gaps = [turns.before_answer, turns.after_answer] * (len(messages) // 2) + [turns.ending]
    prompt = opening + "".join(message + gap for message, gap in zip(messages, gaps, strict=True))
    return re.sub(f"{DATE_MARK}([{DATE_LETTERS}])", lambda match: TODAY.strftime(f"%{match[1]}"), prompt)
