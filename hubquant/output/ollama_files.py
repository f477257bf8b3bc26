"""Writes Ollama's files from a manifest's record: the Modelfile, and the `template` and `params` that the Hub serves.

The record's texts come from the source, or from a downloaded manifest. Each is written as an escaped Go string, so none
can end the Modelfile's quotes or act in the template.
"""

import math
import re

from hubquant.json_text import dump_object
from hubquant.records.chat import DATE_LETTERS, DATE_MARK, ChatRecord, Role, Turns
from hubquant.records.files import MODELFILE, OLLAMA_PARAMS, OLLAMA_TEMPLATE

# Ollama's name for each sampling key of generation_config.json.
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November"),
    "December",
)
# Ollama gives today's date only as YYYY-MM-DD.
_DATE_PARTS = {
    "Y": "slice currentDate 0 4",
    "m": "slice currentDate 5 7",
    "d": "slice currentDate 8 10",
    "B": "$month",
    "b": "slice $month 0 3",
}
_FIND_MONTH = "{{- $month := slice currentDate 5 7 }}" + "".join(
    f'\n{{{{- if eq $month "{number:02}" }}}}{{{{ $month = "{name}" }}}}{{{{ end }}}}'
    for number, name in enumerate(_MONTHS, 1)
)
_FIND_LAST = """{{- $last := 0 }}
{{- range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}"""
# Go's templates have neither a trim nor a minus. `len (slice . 1)` is the index of the last byte.
_TRIM = r"""{{- define "trim" }}{{ if . }}
  {{- if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trim" (slice . 1) }}
  {{- else if eq (slice . (len (slice . 1))) " " "\n" "\t" "\r" }}{{ template "trim" (slice . 0 (len (slice . 1))) }}
  {{- else }}{{ . }}{{ end }}
{{- end }}{{ end }}"""
# Ollama takes the texts around `.Thinking` for the tags of a thought, and then keeps thoughts out of the answers.
_THINKING_TAGS = "{{- if false }}<think>{{ .Thinking }}</think>{{ end }}"


def ollama_files(model_file: str, chat: ChatRecord) -> dict[str, bytes]:
    """Return Ollama's files by name.

    `template` and `params` are written only for a plain chat template. For any other, the Hub's own translation of the
    template stays in use, because that may keep tool calls.
    """
    template = _go_template(chat.turns) if chat.turns else "{{ .Prompt }}"
    parameters = {
        name: int(value) if name == "top_k" else value
        for key, name in _PARAMETERS.items()
        if math.isfinite(value := chat.sampling.get(key, math.nan))
    }
    # A Modelfile cannot escape a parameter. The header names the end tokens too, so Ollama stops at the others anyway.
    stops = [stop for stop in chat.stops if _is_quotable(stop)]
    lines = [
        "# For another preset, name its file in the next line. Then run: ollama create NAME -f Modelfile",
        f'FROM "./{"".join(char if _is_quotable(char) else "_" for char in model_file)}"',
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops),
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
    ]
    files = {MODELFILE: "".join(f"{line}\n" for line in lines).encode()}
    if chat.is_plain:
        files |= {OLLAMA_TEMPLATE: template.encode(), OLLAMA_PARAMS: dump_object({"stop": stops, **parameters})}
    return files


def _is_quotable(text: str) -> bool:
    return bool(text) and text.isprintable() and '"' not in text


def _go_template(turns: Turns) -> str:
    """Return a Go template that lays out a chat as `Turns` describes. `{{-` drops the line breaks between actions."""

    def content(role: Role, field: str) -> str:
        return f'{{{{- template "trim" {field} }}}}' if role in turns.trimmed else f"{{{{- {field} }}}}"

    system = _text(turns.before_system) + content("system", "$.System") + _text(turns.after_system)
    ending = _text(turns.ending)
    if turns.drops_thinking and turns.ending_without_thinking is not None:
        ending = _go_if("and .IsThinkSet (not .Think)", _text(turns.ending_without_thinking), ending)
    opening = _text(turns.opening)
    lines = [
        '{{- $previous := "none" }}',
        _go_if(".System", system, opening) if not turns.system_is_last else opening,
        "{{- range $i, $_ := .Messages }}",
        f"  {_THINKING_TAGS}" if turns.drops_thinking else "",
        '  {{- if eq .Role "assistant" }}',
        "    " + _text(turns.before_answer) + content("assistant", ".Content"),
        '    {{- $previous = "assistant" }}',
        '  {{- else if ne .Role "system" }}',
        "    " + _go_if('eq $previous "assistant"', _text(turns.after_answer)),
        "    " + _go_if('eq $previous "user"', _text("\n\n")),  # As Ollama joins messages of one role.
        "    " + _go_if("and $.System (eq $i $last)", system) if turns.system_is_last else "",
        "    " + content("user", ".Content"),
        '    {{- $previous = "user" }}',
        "  {{- end }}",
        "{{- end }}",
        _go_if('ne $previous "assistant"', ending),  # After an assistant's message, the model continues that message.
    ]
    if turns.system_is_last:
        lines.insert(0, _FIND_LAST)
    if any("$month" in line for line in lines):
        lines.insert(0, _FIND_MONTH)
    return "\n".join(filter(None, [_TRIM if turns.trimmed else "", *lines]))


def _go_if(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{{{- if {condition} }}}}{then}{'{{ else }}' + otherwise if otherwise else ''}{{{{ end }}}}"


def _text(text: str) -> str:
    """Return the actions that print a text, with today's date in place of its marks."""
    parts = enumerate(re.split(f"{DATE_MARK}([{DATE_LETTERS}])", text))
    return "".join(
        f"{{{{- {_DATE_PARTS[part] if index % 2 else _go_string(part)} }}}}" for index, part in parts if part
    )


def _go_string(text: str) -> str:
    """Quote a text for Go. The result has no quotation mark inside, and nothing that a Modelfile would drop."""

    def escaped(char: str) -> str:
        if char in '\n\\"':
            return {"\n": r"\n", "\\": r"\\", '"': r"\x22"}[char]
        # Go and Python may disagree on which other characters are printable, and Go's strings have no surrogates.
        return char if " " <= char <= "~" else rf"\U{ord(char.encode(errors='replace').decode()):08x}"

    return f'"{"".join(map(escaped, text))}"'
