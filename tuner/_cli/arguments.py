"""Options that several commands share, and the spellings of their values."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from tuner._cli.startup import import_database_library
from tuner._core.fields import FIELDS, Field

if TYPE_CHECKING:
    from tuner._core.problem import Problem
    from tuner._core.ranges import Task
    from tuner._tuning.options import Recipe

Command = TypeVar("Command", bound=Callable[..., Any])

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1, "k": 1024, "kb": 1024, "kib": 1024}
_MAX_SECONDS = 30 * 86400
_SHIPPED = "tuner.shipped"


def _quantity(text: str, units: Mapping[str, float]) -> float:
    """Returns the amount in the base unit, or zero if the text is not a number with one of the units."""
    match = re.fullmatch(r"([0-9]{1,12}\.?[0-9]*|\.[0-9]+)\s*([a-z]*)", text.strip().lower())
    return float(match[1]) * units.get(match[2], 0) if match else 0


def duration(text: str) -> float:
    if not 0 < (seconds := _quantity(text, _SECONDS)) <= _MAX_SECONDS:
        raise click.BadParameter(f"{text!r} is not a duration above zero and under a month. Write 10s, 500ms or 2m.")
    return seconds


def _size(text: str) -> int:
    if (size := int(_quantity(text, _BYTES))) < 1:
        raise click.BadParameter(f"{text!r} is not a size above zero. Write bytes, such as 49152, or 48KiB.")
    return size


def percentage(text: str) -> float:
    """Parses text such as 5 or 2.5%, and returns it as a fraction."""
    if not re.fullmatch(r"([0-9]{1,6}\.?[0-9]*|\.[0-9]+)\s*%?", text.strip()):
        raise click.BadParameter(f"{text!r} is not a percentage. Write 5, or 2.5%.")
    return float(text.strip().rstrip("%")) / 100


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _note_shipped(context: click.Context, _: click.Parameter, shipped: bool) -> None:
    context.meta[_SHIPPED] = shipped


def _database(context: click.Context, _: click.Parameter, path: Path) -> Path:
    import_database_library()
    if not context.meta.get(_SHIPPED):
        return path
    from tuner._core.files import data_path

    refuse_with_shipped("--db", context.get_parameter_source("database") is ParameterSource.COMMANDLINE)
    return data_path("tuning.db")


def refuse_with_shipped(what: str, is_given: object) -> None:
    if is_given and click.get_current_context().meta.get(_SHIPPED):
        raise click.UsageError(f"--shipped reads the package's own results, and does not go with {what}.")


database_option = click.option(
    "--db",
    "database",
    type=click.Path(path_type=Path),
    envvar="TUNE_DB",
    default="tuning.db",
    callback=_database,
    help="The database. Default: $TUNE_DB, else ./tuning.db.",
)
# For the commands that only read.
source_options = _all_of(
    database_option,
    click.option(
        "--shipped",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_note_shipped,
        help="Read the results that come with the package.",
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, alone, on standard output.")
shapes_option = click.option(
    "--shape", "shapes", multiple=True, metavar="MxNxK", help="Only this shape, whose M may be a range. Repeatable."
)
gpu_option = click.option("--gpu", metavar="NAME", help="Only GPUs with this name, or else with this in their name.")

kernel_option = click.option(
    "--kernel",
    metavar="FILE",
    help="Read the results of a kernel of your own, by its file or its name, not the winners.",
)

device_option = click.option(
    "--device", type=click.IntRange(min=0), default=0, metavar="N", help="The CUDA device. Default: 0."
)

filter_options = _all_of(
    click.option("--dtype", metavar="TYPE", help="Only this operand type."),
    click.option("--layout", metavar="XY", help="Only this layout."),
    gpu_option,
)


def _field_option(name: str, field: Field) -> Callable[[Any], Any]:
    flag = f"--{name.replace('_', '-')}"
    if field.kind is bool:
        return click.option(flag, is_flag=True, help=field.help)
    kind = click.IntRange(min=field.minimum) if field.kind is int else str
    return click.option(flag, type=kind, default=field.default, metavar=field.metavar, help=field.help)


# The names under which `problem_options` reach a command.
PROBLEM_OPTIONS = ("shapes", *FIELDS)
problem_options = _all_of(
    click.option(
        "--shape", "shapes", multiple=True, required=True, metavar="MxNxK", help="C[M,N] = A[M,K] B[K,N]. Repeatable."
    ),
    *(_field_option(name, field) for name, field in FIELDS.items()),
)

_steering_options = _all_of(
    click.option(
        "--trials", type=click.IntRange(min=1), metavar="N", help="Compile at most this many candidates for each shape."
    ),
    click.option(
        "--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Seeds the search. Default: 0."
    ),
    click.option("--retune", is_flag=True, help="Search again, and race the stored winner against what is found."),
    click.option("--no-history", is_flag=True, hidden=True, expose_value=False),  # does nothing, but was released
    click.option(
        "--family",
        "families",
        multiple=True,
        metavar="NAME",
        help="mma, wgmma, skinny, gemv, qgemv or simt. Repeatable.",
    ),
    click.option(
        "--space",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A TOML search space to use instead of the built-in ones.",
    ),
    click.option(
        "--templates",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        metavar="DIR",
        help="Templates that replace the built-in ones of the same name.",
    ),
    click.option(
        "--kernel",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="The kernel.toml of a kernel of your own, to tune instead. tune new writes one.",
    ),
    click.option(
        "--sampler",
        type=click.Choice(["ours", "tpe", "random", "exhaustive"], case_sensitive=False),
        metavar="NAME",
        help="ours, tpe, random or exhaustive. Default: ours, or tpe with --kernel.",
    ),
    click.option(
        "--max-registers", type=click.IntRange(min=1), metavar="N", help="Prune kernels with more registers a thread."
    ),
    click.option(
        "--max-smem",
        "max_shared_bytes",
        type=_size,
        metavar="BYTES",
        help="Prune kernels with more shared memory a block.",
    ),
    click.option(
        "--l2",
        type=click.Choice(["cold", "warm"]),
        default="cold",
        help="Rotate operands so that L2 is cold (default), or reuse one set.",
    ),
    click.option(
        "--time-limit",
        "time_limit_s",
        type=duration,
        metavar="TIME",
        help="For screening one candidate. Default: 2s, plus more for large shapes.",
    ),
    device_option,
)


invariant_option = click.option(
    "--invariant", is_flag=True, help="Give a row the same bits at every M. A single M stands for all up to it."
)


def search_options(
    budget_help: str = "Search time for each shape. Default: 1.7s, or 10s with --kernel, unless --trials is given.",
) -> Callable[[Command], Command]:
    budget = click.option("--budget", "budget_s", type=duration, metavar="TIME", help=budget_help)
    return _all_of(budget, _steering_options)


def make_problems(shapes: tuple[str, ...], **spelled: Any) -> list["Problem"]:
    """Makes each distinct problem that the values of `problem_options` describe."""
    from tuner._core.problem import make_problem, parse_shape

    return list(dict.fromkeys(make_problem(parse_shape(shape), **spelled) for shape in shapes))


def make_tasks(shapes: tuple[str, ...], **spelled: Any) -> list["Task"]:
    """Works like `make_problems`, but a shape's M may be a range."""
    from tuner._core.problem import make_problem
    from tuner._core.ranges import Range, is_range, parse_shape_range

    def task(shape: str) -> "Task":
        first_m, sizes = parse_shape_range(shape)
        problem = make_problem(sizes, **spelled)
        return Range(first_m, problem) if is_range(shape) else problem

    return list(dict.fromkeys(map(task, shapes)))


def make_recipe(families: tuple[str, ...], l2: str, **options: Any) -> "Recipe":
    """Makes a recipe from the values of `search_options`, less `retune` and `device`."""
    from tuner._core.results import Protocol
    from tuner._tuning.options import Options, Recipe

    names = [name.strip().lower() for listed in families for name in listed.split(",")]
    return Recipe(Options(families=names, protocol=Protocol(l2=l2), **options))
