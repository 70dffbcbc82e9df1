"""How a persistent grid shares out tiles, and the K of the last ones, as common/schedule/schedule.cuh does."""

from functools import lru_cache
from typing import NamedTuple

from tuner._core.hardware import ceil_div
from tuner._core.plan import Expr, evaluate
from tuner._core.problem import Problem

SPLITS = ("none", "even", "stream")


class Schedule(NamedTuple):
    """`clusters` take `whole` tiles in turn, then `sharers` of them divide the other `shared` along K."""

    clusters: Expr
    whole: Expr
    shared: Expr
    sharers: Expr


def make_schedule(split: str, tiles: Expr, slices: Expr, resident: Expr) -> Schedule:
    """Only the tiles that would not fill a last wave of `resident` clusters are shared.

    An even split gives each of them as many clusters; a stream uses every cluster, so some span two tiles.
    """
    if split == "none":
        # As many waves as a full grid would take, on as few clusters as give that count.
        return Schedule(("ceil_div", tiles, ("ceil_div", tiles, resident)), tiles, 0, 0)
    whole: Expr = "mul", ("div", tiles, resident), resident
    shared: Expr = "sub", tiles, whole
    sharers: Expr = "min", resident, ("mul", shared, slices)
    if split == "even":
        sharers = "mul", shared, ("min", ("div", resident, ("max", shared, 1)), slices)
    return Schedule(("max", ("min", whole, resident), sharers), whole, shared, sharers)


def partial_slots(split: str, tiles: Expr, resident: Expr) -> Expr:
    """The most sums over part of K that a schedule on up to `resident` clusters leaves in workspace."""
    return ("add", resident, ("min", tiles, resident)) if split == "stream" else resident


@lru_cache(maxsize=1024)
def tile_rows(problem: Problem, height: int) -> int:
    """Over a whole batch, or over the groups on which experts are tuned."""
    if problem.experts:
        return sum(ceil_div(rows, height) for rows in problem.expert_rows)
    return problem.batch * ceil_div(problem.m, height)


def expert_table_bytes(problem: Problem) -> int:
    """The shared memory of common/schedule/experts.cuh."""
    return 8 * (problem.experts + 1) if problem.experts else 0


class Load(NamedTuple):
    """What falls to the busiest cluster, and how many partial sums all of them make."""

    clusters: int
    whole_tiles: int
    slices: int
    partials: int


@lru_cache(maxsize=4096)
def busiest(split: str, tiles: int, slices: int, resident: int) -> Load:
    clusters, whole, shared, sharers = (evaluate(x, {}) for x in make_schedule(split, tiles, slices, resident))
    whole_tiles = ceil_div(whole, clusters)
    if not sharers:
        return Load(clusters, whole_tiles, whole_tiles * slices, 0)
    partials = sharers + shared if sharers % shared else sharers
    return Load(clusters, whole_tiles, whole_tiles * slices + ceil_div(shared * slices, sharers), partials)
