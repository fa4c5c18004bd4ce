"""Tables as plain text."""

from collections.abc import Collection, Sequence


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """The first row is the head. Columns in `right` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row)) for row in rows
    )
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)
