"""What a manifest records of a GGUF file's chat template. The card and Ollama's files are rendered from that."""

from typing import Literal

from msgspec import Struct

Role = Literal["system", "user", "assistant"]
DATE_MARK = "\ue000"  # In a text of `Turns`, this private-use character and a letter stand for strftime's % and letter.
DATE_LETTERS = "YmdBb"  # The parts of today's date that Ollama's template can print.


class Turns(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The texts that a chat template puts around and between the messages.

    A prompt is `opening`, a user's message, then for each further turn `before_answer`, the answer, `after_answer` and
    a user's message, and then `ending`. A system message stands between `before_system` and `after_system`. These
    three replace the `opening`, or with `system_is_last` they precede the user's last message.
    """

    opening: str
    before_answer: str
    after_answer: str
    ending: str
    before_system: str
    after_system: str
    system_is_last: bool = False
    trimmed: list[Role] = []  # The roles whose messages lose the spaces around them.
    drops_thinking: bool = False  # Whether earlier answers lose their <think> blocks.
    ending_without_thinking: str | None = None


class ChatRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A file's prompt format, and how Ollama runs the file."""

    prompt: str = ""  # A short chat with placeholders. Empty without a chat template.
    turns: Turns | None = None  # None without a chat template, or if the turns do not give its prompts.
    is_plain: bool = False  # Whether the template can do no more than its turns: no tool calls, images or the like.
    stops: list[str] = []
    sampling: dict[str, float] = {}  # By the keys of generation_config.json.
    ollama_obstacle: str = ""  # Why Ollama cannot be relied on to run the file, or empty if it can.
    needs_later_ollama: bool = False  # Whether the obstacle is only in the engines of Ollama's older versions.
    ollama_caveat: str = ""  # What an older Ollama gets wrong, although it runs the file.
