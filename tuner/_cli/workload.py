"""`tune workload`."""

import functools
import importlib.util
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tuner._cli.arguments import database_option, invariant_option, json_option, make_recipe, search_options
from tuner._core.errors import InputError, TunerError, install_command

if TYPE_CHECKING:
    from tuner._tuning.campaign.campaign import Job, Row
    from tuner._workloads.workload import Workload

_MAX_NUMBERS = 1000


def _parts(text: str) -> list[str]:
    return re.split(r"\s*[,;]\s*|\s+", text.strip(" ,;[]()"))


def _numbers(text: str, minimum: int, example: str) -> list[int]:
    parts = _parts(text)
    # A leading zero is what is left of a thousands separator, as in 4,096.
    if len(parts) > _MAX_NUMBERS or not all(re.fullmatch("0|[1-9][0-9]{0,8}", p) and int(p) >= minimum for p in parts):
        raise click.BadParameter(f"{text[:60]!r} is not a list of whole numbers from {minimum} up. Write {example}.")
    return list(dict.fromkeys(map(int, parts)))


def _tokens(text: str) -> list[int | tuple[int, int]]:
    """Each is a count, or the first and last of a range."""
    from tuner._core.ranges import is_range, join_dots, parse_span

    if not is_range(text):
        return [*_numbers(text, 1, "1,16,4096 or 1..8192")]
    parts = _parts(join_dots(text))
    if len(parts) > _MAX_NUMBERS or any(re.search(r"(^|\.)0[0-9]", part) for part in parts):
        raise click.BadParameter(f"{text[:60]!r} is not a list of ranges. Write 1..8192, with no other separator.")
    return [parse_span(part, "count of tokens") for part in parts]


def _devices(text: str) -> list[int]:
    """Empty for all."""
    return [] if text.strip().lower() == "all" else _numbers(text, 0, "0,1,3, or all")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--tokens",
    type=_tokens,
    multiple=True,
    metavar="LIST",
    help="Tokens in a pass: a range such as 1..8192, or for a model a list. Default: 1,16,64.",
)
@click.option("--tp", type=click.IntRange(min=1), metavar="N", help="For a model: tensor-parallel ranks. Default: 1.")
@click.option(
    "--for",
    "framework",
    type=click.Choice(["transformers", "vllm"], case_sensitive=False),
    help="For a model: the shapes that table.patch asks for, or the fused ones.",
)
@click.option("--unfused", is_flag=True, help="For a model: Q, K, V, gate, up and each expert apart.")
@click.option("--fuse", is_flag=True, help="For a model: the products of table.patch(model, fuse=True).")
@click.option("--dtype", metavar="TYPE", help="Use this type in place of the file's.")
@click.option("--lossless", is_flag=True, help="Tune bf16 weights as bf12, for table.patch(model, lossless=True).")
@click.option("--bucket", is_flag=True, help="Of the Ms that round up to one power of two, keep the largest.")
@click.option("--list", "list_only", is_flag=True, help="Show the problems and stop. It needs no GPU.")
@invariant_option
@search_options("Wall time for the whole workload, races included. Default: 7s of a GPU for each problem.")
@click.option("--devices", type=_devices, metavar="all|LIST", help="Share the work among these GPUs. It needs Dask.")
@click.option("--scheduler", metavar="ADDRESS", help="Share the work among the workers of this Dask scheduler.")
@database_option
@json_option
def workload(
    file: Path,
    tokens: tuple[list[int | tuple[int, int]], ...],
    tp: int | None,
    framework: str | None,
    unfused: bool,
    fuse: bool,
    dtype: str | None,
    lossless: bool,
    bucket: bool,
    list_only: bool,
    budget_s: float | None,
    retune: bool,
    device: int,
    devices: list[int] | None,
    scheduler: str | None,
    database: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Tune a model or a trace, and predict its gain over cuBLASLt.

    FILE is a Hugging Face config.json, its folder or its Hub id, a PyTorch TunableOp file, a cuBLASLt log,
    DeepBench's CSV, or CSV or JSON with m, n and k. After an interruption, run the same command to go on.

    \b
    Examples:
      tune workload config.json --tokens 1..8192
      tune workload config.json --tp 8 --tokens 1,16,64,4096
      tune workload Qwen/Qwen3-8B --for transformers --tokens 1
      tune workload cublaslt.log --bucket --list
      tune workload shapes.csv --budget 10m --devices all
    """
    deadline = time.monotonic() + budget_s if budget_s else None
    from tuner._cli import workload_views
    from tuner._workloads.huggingface import Deployment
    from tuner._workloads.importer import read_workload
    from tuner._workloads.workload import invariant_demands

    one_device = click.get_current_context().get_parameter_source("device") is not ParameterSource.DEFAULT
    if one_device + (devices is not None) + (scheduler is not None) > 1:
        raise InputError("--device, --devices and --scheduler each say where to tune. Give one of them.")
    given = list(dict.fromkeys(item for listed in tokens for item in listed))
    counts = [item for item in given if isinstance(item, int)]
    # Beside a range, a single count is a range too.
    spans = [(x, x) if isinstance(x, int) else x for x in given] if counts != given else []
    deployment = None
    if unfused and framework == "vllm":
        raise InputError("vLLM fuses its layers, so --for vllm does not go with --unfused. Leave one out.")
    if fuse and (unfused or framework == "vllm" or (tp or 1) > 1):
        raise InputError("--fuse is for Transformers on one GPU, so it goes with no --unfused, --for vllm or --tp.")
    if fuse and options["invariant"]:
        raise InputError("A block is fused only at the Ms where that is quicker. Leave out --fuse or --invariant.")
    if given or tp or unfused or framework or fuse:
        framework = "transformers" if fuse else framework
        fused = fuse or (not unfused and framework != "transformers")
        ranges = list(dict.fromkeys(spans))
        deployment = Deployment(counts or Deployment().tokens, tp or 1, fused, ranges, framework, fuse)
    found = read_workload(file, deployment, dtype=dtype, bucket=bucket, lossless=lossless)
    if lossless and not any(demand.problem.is_bf12 for demand in found.demands):
        raise InputError("No layer is dense bf16 with a K that 32 divides. Leave out --lossless, or add --dtype bf16.")
    demands = invariant_demands(found.demands) if options["invariant"] else found.demands
    if list_only:
        workload_views.print_list(found, demands, as_json)
        return
    from tuner._tuning.campaign.campaign import PLACES, Job

    workload_views.print_caveats(found)
    _require_something_to_tune(found)
    recipe = make_recipe(places=PLACES, **options)
    job = Job(demands, database, recipe, deadline, retune, workload_views.print_settled, found.chains)
    rows = _tune_here(job, device) if devices is None and scheduler is None else _tune_shared(job, devices, scheduler)
    workload_views.print_rows(rows, database, as_json)
    if failed := [row for row in rows if row.status == "failed"]:
        raise TunerError(f"{len(failed)} of {len(rows)} problems failed. The first: {failed[0].reason}")


def _require_something_to_tune(found: "Workload") -> None:
    from tuner._core.support import why_unsupported

    reasons = [why_unsupported(demand.problem) for demand in found.demands]
    if all(reasons):
        raise InputError(f"No problem can be tuned. {reasons[0]}\n--dtype changes their type, and --list shows them.")


def _tune_here(job: "Job", device: int) -> list["Row"]:
    from dataclasses import replace

    from tuner._cli.printing import print_text
    from tuner._cli.progress import ProgressDisplay
    from tuner._core.support import why_unsupported
    from tuner._tuning.campaign.one_gpu import tune_workload
    from tuner._tuning.tuner import open_tuner

    def report(row: "Row", left: int) -> None:
        display.clear()
        job.report(row, left)

    def say(text: str) -> None:
        display.clear()
        print_text(text, stderr=True)

    first = next(demand.task for demand in job.demands if not why_unsupported(demand.problem))
    display = ProgressDisplay(log_phases=False)
    with display, open_tuner(device, job.database, job.recipe, display.update, first) as tuner:
        return tune_workload(replace(job, report=report, say=say), tuner)


def _tune_shared(job: "Job", devices: list[int] | None, scheduler: str | None) -> list["Row"]:
    from tuner._cli import printing
    from tuner._gpu import device
    from tuner._store.connection import require_writable

    if importlib.util.find_spec("distributed") is None:
        command = install_command("distributed>=2025.4")
        raise InputError(f"--devices and --scheduler need Dask. Install it with: {command}")
    require_writable(job.database)
    if scheduler is None:
        devices = devices or list(range(max(1, device.device_count())))
        for index in devices:
            device.describe(index)
    from tuner._tuning.cluster import clients
    from tuner._tuning.cluster.coordinator import tune_on_cluster

    with clients.start(devices) if devices else clients.join(scheduler or "") as client:
        say = functools.partial(printing.print_text, stderr=True)
        return [row for part in job.parts() for row in tune_on_cluster(part, client, say)]
