"""`tune report`."""

from pathlib import Path
from typing import Any

import click

from tuner._cli.arguments import filter_options, shapes_option, source_options
from tuner._core.errors import InputError, TunerError


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default="report.html", help="Default: report.html.")
@shapes_option
@filter_options
@source_options
def report(out: Path, database: Path, **filters: Any) -> None:
    """Write charts of the results and their searches, as one HTML file.

    It needs no GPU, and the file needs no network.

    \b
    Example:
      tune report --out report.html
    """
    from tuner._cli import printing
    from tuner._cli.output import write_output
    from tuner._cli.selection import make_selector
    from tuner._inspect.report.page import MAX_PROBLEMS, render
    from tuner._store import connection
    from tuner._store.ranges import RangeReader

    with connection.reading(database) as db:
        store, selects = RangeReader(db), make_selector(db, database, **filters)
        ranges = store.range_results(selects)
        if (count := len(ranges) + sum(not line.interval for line in store.headlines(selects))) > MAX_PROBLEMS:
            raise InputError(
                f"A report holds {MAX_PROBLEMS} winners, not {count:,}. Select with --gpu, --dtype or --shape."
            )
        if not count:
            raise TunerError(f"{database} has no winner to report. See tune db list, or add one with tune gemm.")
        title = click.format_filename(database.name)
        page = render(store.winners(selects), ranges, lambda result: store.search_trials(result.search.run_id), title)
    write_output(page, out)
    what = f"{count - len(ranges):,} winners" + f" and {len(ranges):,} ranges" * bool(ranges)
    printing.print_text(f"Wrote {what} to {out}.", stderr=True)
