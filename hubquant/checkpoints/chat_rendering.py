"""Renders a chat template as transformers would, without trusting it.

Jinja's sandbox keeps a template away from files and code, but not from endless loops or huge strings. So the sandbox
runs in a process of its own, with limits. That process runs this file as a script, so it imports nothing of hubquant.
"""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

TODAY = datetime(2031, 2, 3)  # A fixed date keeps the renderings the same on every day.
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")  # A tag that only transformers knows.
_CPU_SECONDS, _WALL_SECONDS = 3, 60
_MEMORY_BYTES, _LONGEST_PROMPT = 1 << 30, 100_000


class Chat(NamedTuple):
    """A template's variables, such as `messages`.

    With a `date_mark`, the template's `strftime_now` returns its format string, with that mark in the place of each %.
    """

    variables: Mapping[str, Any]
    date_mark: str = ""


class Rendering(NamedTuple):
    """A rendered prompt, or None and an error. The error's text comes from the template, so it cannot be trusted."""

    prompt: str | None
    error: str = ""


def render_chats(template: str, chats: Sequence[Chat]) -> list[Rendering]:
    """Render each chat. A call starts a process, so give all chats at once."""
    results = _render_in_process(json.dumps([template, chats]))
    return list(results or [Rendering(None, "it takes too much time or memory")] * len(chats))


@lru_cache(maxsize=8)  # All rungs of a ladder render the same chats.
def _render_in_process(request: str) -> tuple[Rendering, ...]:
    with suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-P", __file__]
        done = subprocess.run(command, input=request.encode(), capture_output=True, timeout=_WALL_SECONDS)
        if not done.returncode:
            return tuple(Rendering(*each) for each in json.loads(done.stdout))
    return ()


def _render(template: str, chats: Sequence[Chat]) -> list[Rendering]:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    def strftime_now(date_mark: str, format: str) -> str:
        return format.replace("%", date_mark) if date_mark else TODAY.strftime(format)

    extensions = ["jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = tojson
    compiled, results = None, []
    for variables, date_mark in chats:
        try:
            compiled = compiled or environment.from_string(GENERATION_TAG.sub(r"{%\1 \2with \3%}", template))
            now = partial(strftime_now, date_mark)
            prompt = compiled.render(variables, raise_exception=raise_exception, strftime_now=now)
            results.append(Rendering(prompt) if len(prompt) <= _LONGEST_PROMPT else Rendering(None, "it is too long"))
        except Exception as error:  # A template can raise anything.
            results.append(Rendering(None, str(error)[:300] or type(error).__name__))
    return results


if __name__ == "__main__":
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limits, and macOS refuses RLIMIT_AS.
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    print(json.dumps(_render(*json.load(sys.stdin))))
