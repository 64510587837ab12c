"""What the commands that list things share."""

from collections.abc import Sequence

import click


class ListingGroup(click.Group):
    """With no subcommand, it runs `list`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the heading. A cell that is None shows as a dash."""
    texts = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)
