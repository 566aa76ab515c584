"""A picture of a terminal, for the README."""

from html import escape

COLUMNS, CHARACTER, LINE, MARGIN = 110, 8.45, 19, 16


def write(path, session):
    """`session` is a list of scripts, each with what it printed. Long lines are cut."""
    rows = []
    for script, printed in session:
        rows += [(f"$ {line}", "#7ee787") for line in script.splitlines()]
        rows += [(line, "#e6edf3") for line in printed.splitlines()]
    width, height = round(COLUMNS * CHARACTER) + 2 * MARGIN, LINE * len(rows) + 2 * MARGIN
    svg = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="monospace" font-size="14">',
        '<rect width="100%" height="100%" rx="8" fill="#161b22"/>',
    ]
    for number, (text, colour) in enumerate(rows, 1):
        shown = escape(text if len(text) <= COLUMNS else f"{text[: COLUMNS - 1]}…")
        place = f'x="{MARGIN}" y="{MARGIN + LINE * number - 5}"'
        svg.append(f'<text xml:space="preserve" {place} fill="{colour}">{shown}</text>')
    path.write_text("\n".join([*svg, "</svg>\n"]))
