"""`tune bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import database_option, json_option, make_recipe, search_options
from tuner._core.errors import TunerError

if TYPE_CHECKING:
    from tuner._tuning.suite import BenchRow


@click.command()
@click.argument("suite", type=click.Path(path_type=Path), metavar="SUITE.csv")
@click.option("--group", "groups", multiple=True, metavar="NAME", help="Only this group's rows. Repeatable.")
@search_options()
@database_option
@json_option
def bench(
    suite: Path, groups: tuple[str, ...], retune: bool, device: int, database: Path, as_json: bool, **options: Any
) -> None:
    """Time a suite's winners beside cuBLASLt, tuning what is missing.

    The suite may be any file that tune workload reads. Each row is stored as it finishes, so an interrupted run does
    not tune it again.

    \b
    Examples:
      tune bench benchmarks/core.csv
      tune bench benchmarks/core.csv --group decode --json
    """
    from tuner._cli import printing, views, workload_views
    from tuner._cli.progress import ProgressDisplay
    from tuner._tuning.suite import bench_row, summarise_groups
    from tuner._tuning.tuner import open_tuner
    from tuner._workloads.importer import read_workload
    from tuner._workloads.suite import suite_rows

    workload = read_workload(suite)
    rows = suite_rows(workload, groups)
    recipe = make_recipe(**options)
    workload_views.print_caveats(workload)
    done = []
    display = ProgressDisplay(log_phases=False)
    with open_tuner(device, database, recipe, display.update) as tuner:
        for number, row in enumerate(rows, 1):
            with display:
                done.append(bench_row(tuner, row, retune=retune))
            result = done[-1].result
            outcome = views.verdict(result) if result else done[-1].status
            printing.print_text(f"[{number}/{len(rows)}] {row.problem}: {outcome}", stderr=True)

    if as_json:
        printing.print_json([_record(row, tuner.gpu.name) for row in done])
    else:
        views.print_bench_rows(done, tuner.gpu.name)
    views.print_group_summaries(summarise_groups(done), stderr=as_json)
    if failed := [row for row in done if row.status == "failed"]:
        raise TunerError(f"{len(failed)} of {len(done)} rows failed. The first: {failed[0].reason}")


def _record(row: "BenchRow", gpu: str) -> dict[str, Any]:
    from tuner._inspect.records import result_record, unmeasured_record

    figures = result_record(row.result) if row.result else unmeasured_record(gpu, row.row.problem)
    return {"group": row.row.group, "status": row.status, "reason": row.reason} | figures
