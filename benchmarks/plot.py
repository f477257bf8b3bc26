"""Draws docs/kl-against-size.svg from the tables in docs/benchmarks.md. Run it after changing their figures."""

from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

from hubquant_cards import Point, size_against_loss

DOCS = Path(__file__).resolve().parents[1] / "docs"
PANELS = {"GGUF": "Granite", "MLX": "SmolLM2-135M"}  # The heading of each table, and the model that is drawn from it.


def points(heading: str, model: str) -> list[Point]:
    """Return the model's rows in the table under this heading. A peer has only its best row for each size."""
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").split(f"\n### {heading}\n")[1].split("\n#")[0]
    found = []
    for row in (line for line in section.splitlines() if line.startswith(f"| {model} |")):
        _, maker, settings, size, *divergences, _, _ = (cell.strip() for cell in row.strip("|").split("|"))
        if maker == "hubquant":
            series, label = "hubquant, best" if "best" in settings else "hubquant, by default", ""
        else:
            series, label = maker, settings.replace("`", "")
        found.append(Point(float(size.removesuffix(" MB")) * 1e6, fmean(map(float, divergences)), label, series))
    best = {(each.series, round(each.nbytes / 1e6)): each for each in sorted(found, key=lambda each: -each.kl)}
    return [each for each in found if each in best.values()]


def main() -> None:
    ElementTree.register_namespace("", "http://www.w3.org/2000/svg")
    figure, height = ElementTree.Element("svg"), 0
    for heading, model in PANELS.items():
        title = f"{model} in {heading}: the mean loss on three texts (lower is better)"
        panel = ElementTree.fromstring(size_against_loss(points(heading, model), title))
        panel.set("y", str(height))
        figure.append(panel)
        height += int(panel.attrib["height"])
    width = figure[0].attrib["width"]
    figure.attrib |= {"width": width, "height": str(height), "viewBox": f"0 0 {width} {height}"}
    ElementTree.ElementTree(figure).write(DOCS / "kl-against-size.svg", encoding="utf-8")


if __name__ == "__main__":
    main()
