"""`tune explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner._cli.arguments import (
    device_option,
    json_option,
    kernel_option,
    make_problems,
    problem_options,
    refuse_with_shipped,
    source_options,
)
from tuner._core.errors import TunerError

if TYPE_CHECKING:
    from tuner._core.hardware import Gpu
    from tuner._core.kernel import Kernel
    from tuner._core.problem import Problem
    from tuner._core.results import Result
    from tuner._store.reader import Reader


@click.command()
@problem_options
@click.option("--gpu", metavar="NAME", help="A GPU in the database. Default: this machine's, else the only one there.")
@click.option("--arch", metavar="ARCH", help="Ask about a typical card of this architecture instead, such as sm_80.")
@click.option("--source", is_flag=True, help="Print the winner's CUDA source, and nothing else.")
@click.option("--ptx", is_flag=True, help="Print its PTX, compiled again from that source.")
@click.option("--sass", is_flag=True, help="Print its machine code.")
@click.option("--profile", is_flag=True, help="Run Nsight Compute on the winner first, and store its counters.")
@kernel_option
@device_option
@source_options
@json_option
def explain(
    gpu: str | None,
    arch: str | None,
    source: bool,
    ptx: bool,
    sass: bool,
    profile: bool,
    kernel: str | None,
    device: int,
    database: Path,
    as_json: bool,
    **spelled: Any,
) -> None:
    """Say what limits a shape, and why its winner won. Only --profile needs a GPU.

    \b
    Examples:
      tune explain --shape 16x4096x4096
      tune explain --shape 16x4096x4096 --profile
      tune explain --shape 4097x4097x4097 --dtype int8 --layout nn --arch sm_80
    """
    from tuner._cli import explain_views, printing
    from tuner._cli.selection import reader_for
    from tuner._core.hardware import typical_gpu
    from tuner._inspect.explain import explanation
    from tuner._store import connection

    problems = make_problems(**spelled)
    refuse_with_shipped("--profile, which stores what it finds", profile)
    if gpu and arch:
        raise click.UsageError("--gpu and --arch each name the card. Give one of them.")
    if (listings := source + ptx + sass) and (listings + as_json > 1 or len(problems) > 1):
        raise click.UsageError("Give one of --source, --ptx, --sass and --json, and for a listing one --shape.")
    if profile and (gpu or arch or listings):
        raise click.UsageError("--profile runs on this machine's --device, and goes with no other card or a listing.")
    if profile:
        _profile(problems, device, database, kernel)
    with connection.reading(database, missing_ok=not (gpu or listings)) as db:
        store = reader_for(db, database, kernel)
        card = typical_gpu(arch) if arch else _card(store, database, gpu, device, problems)
        if listings:
            click.echo(_listing(store.kernel(_winner(store, card, problems[0]).best.digest), card.arch, ptx, sass))
            return
        found = [explanation.explain(db, card, problem, store) for problem in problems]
    if as_json:
        printing.print_json([explain_views.record(one) for one in found])
        return
    for one in found:
        explain_views.print_explanation(one, typical=bool(arch))


def _card(store: "Reader", database: Path, name: str | None, index: int, problems: list["Problem"]) -> "Gpu":
    from tuner._cli.cards import stored_card
    from tuner._gpu import device

    if name is None and device.local_card(index):
        return device.describe(index)
    if name is None:
        tuned_on = [card for card in store.gpus() if all(store.winner(card, problem) for problem in problems)]
        if len(tuned_on) == 1:
            return tuned_on[0]
    return stored_card(store, database, name, "Name one with --gpu, or an architecture with --arch.")


def _winner(store: "Reader", gpu: "Gpu", problem: "Problem") -> "Result":
    if (result := store.winner_or_interval(gpu, problem)) is None:
        raise TunerError(f"{problem} has not been tuned on {gpu.name}. See tune db list, or tune it with tune gemm.")
    return result


def _profile(problems: list["Problem"], index: int, database: Path, kernel: str | None) -> None:
    from tuner._cli.selection import reader_for
    from tuner._gpu import device
    from tuner._store import connection
    from tuner._tuning.hardware_evidence import profile_winner

    with connection.reading(database) as db:
        card = device.describe(index)
        winners = [_winner(reader_for(db, database, kernel), card, problem) for problem in problems]
    for result in winners:
        profile_winner(result, index, database)


def _listing(kernel: "Kernel", arch: str, ptx: bool, sass: bool) -> str:
    from tuner._inspect.explain.machine_code import disassemble
    from tuner._kernels.compiler import nvrtc

    if ptx:
        try:
            return nvrtc.compile_source(kernel.source, nvrtc.options_for(arch), ptx=True).ptx
        except nvrtc.CompileError as error:
            raise TunerError(f"NVRTC {nvrtc.version()} cannot compile it: {error}. Use --sass.") from None
    return disassemble(kernel.cubin) if sass else kernel.source
