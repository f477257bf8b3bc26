"""Reads the file of `--chat-template`, and puts its template into a source's side files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hubquant.checkpoints.scrubbing import credentials_in
from hubquant.errors import InputError
from hubquant.json_text import as_utf8, dump_object, parse_object, refuse_lfs_pointer
from hubquant.options import Location
from hubquant.records.files import TEMPLATE_CONFIGS, TEMPLATE_FILE
from hubquant.records.manifest import parse_manifest, recorded_template
from hubquant.text import expand_home

OF_THE_SOURCE = "source"  # This value of the option goes back to the source's own template.
_MAX_FILE_BYTES, _MAX_CHARACTERS = 64 << 20, 1 << 20
_QUESTION = "Why is the sky blue?"
_TURNS = (("user", _QUESTION), ("assistant", "Air scatters blue light most."), ("user", "And at dusk?"))
_TOKENS = {f"{kind}_token": f"<{kind}>" for kind in ("bos", "eos", "unk", "pad")}


def read_chat_template(location: Location) -> str:
    """Return the template in a Jinja file, or under `chat_template` in a JSON file. Return "" for the source's own.

    Refuse a template that does not turn a plain chat into a prompt.
    """
    if location == OF_THE_SOURCE:
        return ""
    file = expand_home(location)
    title = f"--chat-template {file}"
    if not file.is_file() or file.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{title} is not a template's file. Give the path of a .jinja file.")
    data = as_utf8(file.read_bytes(), title)
    refuse_lfs_pointer(data, title)
    template = _in_json(data, title) if file.suffix.lower() == ".json" else _unquoted(data.decode())
    if not isinstance(template, str) or not template.strip() or len(template) > _MAX_CHARACTERS:
        raise InputError(f'{title} holds no template. Give a .jinja file, or JSON with one text as "chat_template".')
    # Jinja reads every kind of line ending as \n, and llama.cpp does not. JSON can hold a lone surrogate.
    template = re.sub(r"\r\n?", "\n", template).encode(errors="replace").decode()
    if places := credentials_in(TEMPLATE_FILE, template.encode()):
        raise InputError(f"{title} holds a credential ({places[0]}), and would be published. Remove the credential.")
    if fault := _rendering_fault(template) or _stray_character(template):
        raise InputError(f"{title} {fault}. Mend the template.")
    return template


def _in_json(data: bytes, title: str) -> object:
    """Return the template in a config or a manifest. In a shared manifest, any variant may hold the template."""
    content = parse_object(data, title)
    if "siblings" in content:
        return recorded_template(parse_manifest(data, title).variants)
    return content.get("chat_template")


def _unquoted(text: str) -> object:
    """Return the template in a text. The text may be the template, a whole JSON config, or a quoted JSON string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text.strip().removesuffix(","))
        return value.get("chat_template", text) if isinstance(value, dict) else value
    return text


def _rendering_fault(template: str) -> str | None:
    """Return why the template fails on a question or on a chat of three turns, or None if it renders both."""
    from hubquant.checkpoints.chat_rendering import Chat, render_chats  # Most runs need no subprocess.

    def chat(turns: int, in_parts: bool) -> Chat:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            | ({"reasoning_content": "That is physics."} if role == "assistant" else {})  # Some templates demand it.
            for role, text in _TURNS[:turns]
        ]
        return Chat({"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None, **_TOKENS})

    # The template of a model that reads images may take a message only as a list of parts.
    renderings = render_chats(template, [chat(turns, in_parts) for turns in (1, 3) for in_parts in (False, True)])
    one_turn, three_turns = renderings[:2], renderings[2:]
    for title, (as_text, in_parts) in (("a user's question", one_turn), ("a chat of three turns", three_turns)):
        if as_text.prompt is None and in_parts.prompt is None:
            return f"does not render {title}: {as_text.error.rstrip('.')}"
    if not any(_QUESTION in (each.prompt or "") for each in one_turn):
        return "gives a prompt without the user's message"
    return None


def _stray_character(template: str) -> str | None:
    """Describe a character that Jinja accepts and llama.cpp does not: a NUL, or an unusual space inside a tag."""
    from jinja2 import Environment

    for line, kind, text in Environment().lex(template):
        is_space_in_tag = kind == "whitespace" or kind.endswith(("_begin", "_end"))
        if stray := re.search(r"[^\S \t\n]" if is_space_in_tag else "\0", text):
            return f"has the character U+{ord(stray[0]):04X} in line {line}, which llama.cpp cannot read there"
    return None


def with_chat_template(files: Mapping[str, bytes], template: str | None) -> dict[str, bytes]:
    """Return the side files with this template as the default in each place where some loader looks for one.

    Templates that have other names, such as `tool_use`, stay.
    """
    if not template:
        return dict(files)
    changed, has_list = {}, False
    for file in (file for file in TEMPLATE_CONFIGS if file in files):
        config = parse_object(files[file], file)
        if (old := config.get("chat_template")) is not None:
            has_list |= isinstance(old, list)
            changed[file] = dump_object(config | {"chat_template": _with_default(old, template)})
    if TEMPLATE_FILE in files or not has_list:  # With this file, transformers would ignore the list's other templates.
        changed[TEMPLATE_FILE] = template.encode()
    return {**files, **changed}


def _with_default(templates: Any, default: str) -> Any:
    """Replace the default in a config's `chat_template`, which is one template or a list of named templates."""
    if not isinstance(templates, list):
        return default
    others = [each for each in templates if isinstance(each, dict) and each.get("name") != "default"]
    return [{"name": "default", "template": default}, *others]
