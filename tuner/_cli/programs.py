"""`tune record` and `tune run`, for a program that is not edited."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from tuner._programs.launching import Finished

_command_argument = click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", type=click.Path(path_type=Path), default="shapes.csv", help="Default: shapes.csv.")
@_command_argument
def record(out: Path, command: tuple[str, ...]) -> None:
    """Write a PyTorch program's products as a workload. Needs no GPU.

    \b
    Examples:
      tune record --out shapes.csv -- python app.py --batch 8
      tune record -- torchrun --nproc-per-node 8 train.py
    """
    from tuner._cli.output import STANDARD_OUTPUT, require_writable, write_output
    from tuner._cli.printing import print_text
    from tuner._core.errors import InputError
    from tuner._core.problem import Problem
    from tuner._programs.demands import demands_of, workload_csv
    from tuner._programs.launching import exit_as, launch
    from tuner._workloads.workload import MAX_PROBLEMS

    if out == STANDARD_OUTPUT:
        raise InputError("Standard output is the program's own. Name a file with --out.")
    require_writable(out)
    finished = launch(command, None)
    on_gpu = any(count.is_on_gpu for count in finished.counts)
    problems, reasons = Counter[Problem](), Counter[str]()
    for (is_on_gpu, problem, outcome), calls in finished.counts.items():
        if problem and is_on_gpu == on_gpu:
            problems[problem] += calls
        else:
            reasons[outcome if is_on_gpu == on_gpu else "it ran on the CPU"] += calls
    for reason, calls in reasons.most_common():
        print_text(f"Left out {calls:,} calls: {reason}.", stderr=True)
    if demands := demands_of(problems):
        write_output(workload_csv(demands[:MAX_PROBLEMS]), out)
        rest = f" The {len(demands) - MAX_PROBLEMS:,} smallest did not fit." * (len(demands) > MAX_PROBLEMS)
        counted = f"{len(demands):,} products in {problems.total():,} calls"
        print_text(f"Recorded {counted} on the {'GPU' if on_gpu else 'CPU'}, in {out}.{rest}", stderr=True)
    else:
        print_text(f"Nothing was recorded, and {out} was not written. {_why_nothing(finished)}".strip(), stderr=True)
    exit_as(finished.status)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("bundle", type=click.Path(path_type=Path))
@_command_argument
def run(bundle: Path, command: tuple[str, ...]) -> None:
    """Run a PyTorch program on a bundle, and print its hit rate.

    \b
    Examples:
      tune run bundle -- python app.py --batch 8
      tune run bundle -- torchrun --nproc-per-node 8 train.py
    """
    from tuner._cli.printing import print_text
    from tuner._deploy.bundle.reading import load_bundle
    from tuner._programs.launching import exit_as, launch
    from tuner.runtime._usage import Usage

    if not (command := command[command[0] == "--" :]):
        raise click.UsageError("Give a command after --, such as python app.py.")
    load_bundle(bundle)
    finished = launch(command, bundle)
    usage = Usage.of(((count.problem, count.outcome, calls) for count, calls in finished.counts.most_common()), {})
    print_text(f"{usage} {_why_nothing(finished)}".strip(), stderr=True)
    exit_as(finished.status)


def _why_nothing(finished: "Finished") -> str:
    return "" if finished.processes else "No process imported PyTorch, or Python ran with -I or -E."
