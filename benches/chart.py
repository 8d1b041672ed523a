"""Draws docs/speed.svg from the first table of docs/performance.md."""

from __future__ import annotations

from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, TOP, ROW, UNIT = 170, 34, 22, 80
COLORS = {"PyTorch": "#d9622b", "llama.cpp": "#2b7bba"}


def ratios() -> list[tuple[str, float]]:
    table = (DOCS / "performance.md").read_text().split("\n| ---")[1].split("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()[1:]]
    return [(row[1].replace("`", "").split(",")[0], float(row[4].strip("*"))) for row in rows if row[4]]


def main() -> None:
    rows = ratios()
    width, height = LEFT + round(UNIT * max(ratio for _, ratio in rows)) + 50, TOP + ROW * len(rows) + 10
    peers = " and ".join(f'<tspan fill="{color}" font-weight="bold">{peer}</tspan>' for peer, color in COLORS.items())
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    shapes.append(f'<text x="{LEFT}" y="20">Times faster than {peers}</text>')
    for index, (name, ratio) in enumerate(rows):
        top, color = TOP + ROW * index, COLORS["llama.cpp" if name.endswith(("prefill", "decode")) else "PyTorch"]
        shapes.append(f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>')
        shapes.append(f'<rect x="{LEFT}" y="{top}" width="{UNIT * ratio:.0f}" height="{ROW - 5}" fill="{color}"/>')
        shapes.append(f'<text x="{LEFT + UNIT * ratio + 6:.0f}" y="{top + 13}">{ratio:.1f}</text>')
    shapes.append(f'<path d="M{LEFT + UNIT} {TOP - 4}V{height - 10}" stroke="#222" stroke-dasharray="3"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    (DOCS / "speed.svg").write_text("\n".join([f'{head} font-size="13">', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
