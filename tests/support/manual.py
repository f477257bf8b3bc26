"""Reads the code blocks of the manual, and compares the output that a page shows with what a command printed.

In a `console` block, a line that starts with `$ ` is a command, and the lines below it are its output. They must be the
printed lines, all of them and in order, with these exceptions:

- `...` alone stands for any number of lines, and within a line for any text.
- Times and transfer rates may differ, and so may the spaces that align a table.
- A measured loss may differ in its last digits, because calibration rounds differently on each processor.
"""

import math
import re
from dataclasses import dataclass

ELISION = "..."
_BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
_TIME_OR_RATE = re.compile(r"\b[\d.]+ (?:ms|s|min|h|[kMG]?B/s)\b")
# A terminal draws these lines over each other, and keeps only the last line of each stage.
_PASSING_PROGRESS = re.compile(r".*: .* (?:to go|left)")
# A loss has a standard error or four decimals. The figures that follow it on its line, such as that error, vary more.
_LOSS = re.compile(r"\d+\.\d+(?=%? ±)|\d\.\d{4}\b")
_LOSS_TOLERANCE, _LATER_TOLERANCE = 0.15, 0.4
_DECIMAL = re.compile(r"\d+\.\d+")


@dataclass(frozen=True)
class Block:
    language: str
    title: str  # The name of the file that the reader is to save the block as, or "".
    text: str

    @property
    def commands(self):
        """Each command line with the output that the page shows. An `sh` block shows none, so any output will do."""
        text = self.text.replace("\\\n", "")
        if self.language == "sh":
            return [(line, ELISION) for line in text.splitlines() if line]
        if self.language == "console":
            return [part.partition("\n")[::2] for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
        return []


def read_blocks(page):
    return [Block(*groups) for groups in _BLOCK.findall(page.read_text())]


def shows(shown, printed):
    """Return whether `shown` is a faithful excerpt of `printed`."""
    printed_lines = [line for line in _normalize(printed) if not _PASSING_PROGRESS.fullmatch(line)]
    return _lines_agree(_normalize(shown), printed_lines)


def shows_failure(shown):
    """Return whether the output is that of a command whose exit status is not 0."""
    return bool(re.search(r"^(error:|failed) ", shown, re.MULTILINE))


def _normalize(text):
    return [" ".join(_TIME_OR_RATE.sub("TIME", line).split()) for line in text.splitlines() if line.strip()]


def _lines_agree(shown, printed):
    if not shown:
        return not printed
    if shown[0] == ELISION:
        return any(_lines_agree(shown[1:], printed[start:]) for start in range(len(printed) + 1))
    return bool(printed) and _line_agrees(shown[0], printed[0]) and _lines_agree(shown[1:], printed[1:])


def _line_agrees(shown, printed):
    loss = _LOSS.search(shown)
    start = loss.start() if loss else len(shown)
    exact, measured = shown[:start], shown[start:]
    pattern = re.escape(exact) + f"({_DECIMAL.pattern})".join(map(re.escape, _DECIMAL.split(measured)))
    match = re.fullmatch(pattern.replace(re.escape(ELISION), ".*?"), printed)
    if not match:
        return False
    return all(
        math.isclose(float(a), float(b), rel_tol=_LATER_TOLERANCE if number else _LOSS_TOLERANCE, abs_tol=0.0003)
        for number, (a, b) in enumerate(zip(_DECIMAL.findall(measured), match.groups(), strict=True))
    )
