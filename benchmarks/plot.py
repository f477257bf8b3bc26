"""Draws docs/granite.svg from the tables in docs/benchmarks.md. Run it after changing Granite's figures there."""

from pathlib import Path

from hubquant_cards import Point, size_against_loss

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLE = "Granite 3.1 1B-A400M: KL divergence on text that calibrated none of them (lower is better)"
GGUF_COLUMNS = ("our rtn", "llama-quantize", "its imatrix", "our gptq")
BEST_ROW = "| | `best`, with the default calibration |"


def cells_of(start: str) -> list[str]:
    """The cells that follow this start of a row."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    (line,) = (line for line in lines if line.startswith(start))
    return [cell.strip() for cell in line.removeprefix(start).split("|")[:-1]]


def point(size: str, kl: str, label: str, series: str) -> Point:
    return Point(round(float(size.removesuffix(" MB")) * 1e6), float(kl), label, series)


def main() -> None:
    points = []
    for mix in ("Q2_K", "Q3_K_M", "Q4_K_M"):
        size, *cells = cells_of(f"| `{mix}` |")
        for series, cell in zip(GGUF_COLUMNS, cells, strict=True):
            if cell:
                points.append(point(size, cell.split("/")[1], mix if series == GGUF_COLUMNS[0] else "", series))
    size, _, kl = cells_of(BEST_ROW)
    points.append(point(size, kl, "", "our best, in MLX"))
    (DOCS / "granite.svg").write_text(size_against_loss(points, TITLE), encoding="utf-8")


if __name__ == "__main__":
    main()
