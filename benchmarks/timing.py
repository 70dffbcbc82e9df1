"""A stopwatch made of PyTorch's graphs and events, so that the benchmarks do not lean on the tuner's own."""

import math
import random
import statistics
from collections.abc import Callable, Mapping
from unittest import mock

import torch


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph, settling: int, measured: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for replay in range(settling + measured):
        if replay == settling:
            start.record()
        graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / measured


def race_us(graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int = 7, turn_ms: float = 60) -> dict[str, float]:
    """The median time of one replay, over shuffled turns that settle and then measure."""
    replays = {name: math.ceil(1e3 * turn_ms / replay_us(graph, 1, 1)) for name, graph in graphs.items()}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(graphs), len(graphs)):
            times[name].append(replay_us(graphs[name], replays[name], replays[name]))
    return {name: statistics.median(turns[1:]) for name, turns in times.items()}


def graph_ms(arrange: Callable[[], object], step: Callable[[], object]) -> float | None:
    """The median time on the GPU of the graphs that a step replays, if it has any. In `generate`, one is a token."""
    replay, pairs = torch.cuda.CUDAGraph.replay, []

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay(graph)
        end.record()
        pairs.append((start, end))

    arrange()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        step()
    if not pairs:
        return None
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairs))
