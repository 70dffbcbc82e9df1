"""From screened kernels to a verdict: heats narrow the field, then a final times it beside cuBLASLt."""

import contextlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tuner._core.formats import FP8
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Baseline, Pick, Protocol
from tuner._measure.bench import Bench, Entrant, Fault
from tuner._measure.race import Placing, race
from tuner._store.writer import Standing
from tuner._tuning.journal import Journal
from tuner._tuning.options import Options
from tuner._tuning.progress import Listener, Phase, Progress
from tuner._tuning.search import failed_trial

_FINAL_PICKS = 2
# A pick that screens this much slower than the best cannot win: sustained load moves the order by a few percent.
_HOPELESS = 1.15


def contending_picks(bench: Bench, picks: Sequence[Pick]) -> list[Pick]:
    """Returns the algorithms that could be cuBLASLt's best, fastest first."""
    times = {}
    for pick in picks:
        with contextlib.suppress(Fault):
            times[pick] = bench.screen(pick).time_us
    return [pick for pick in sorted(times, key=times.__getitem__) if times[pick] <= _HOPELESS * min(times.values())]


@dataclass(frozen=True)
class Finals:
    bench: Bench
    journal: Journal
    problem: Problem
    options: Options
    rng: random.Random
    listener: Listener

    def best_picks(self, picks: Sequence[Pick]) -> list[Pick]:
        field = self._heats(contending_picks(self.bench, picks), _FINAL_PICKS, "baseline")
        return [entrant for entrant in field if isinstance(entrant, Pick)]

    def best_kernels(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        field = self._heats(kernels, self.options.places.final, "heats")
        return [entrant for entrant in field if isinstance(entrant, Kernel)]

    def final(
        self, kernels: Sequence[Kernel], picks: Sequence[Pick], incumbent: Kernel | None = None
    ) -> tuple[list[Standing], Baseline | None]:
        """`incumbent` is a stored winner from outside the search's scope."""
        in_scope = {kernel.digest: kernel for kernel in kernels}
        everyone = ({incumbent.digest: incumbent} if incumbent else {}) | in_scope
        placings = self._race([*everyone.values(), *picks], self.options.protocol, "final")
        standings = [
            Standing(entrant, timing, error, entrant.digest in in_scope)
            for entrant, timing, error in placings
            if isinstance(entrant, Kernel)
        ]
        baselines = (Baseline(entrant, timing) for entrant, timing, _ in placings if isinstance(entrant, Pick))
        baseline, protocol = next(baselines, None), self.options.protocol
        if baseline and self.problem.out_dtype in FP8:
            with contextlib.suppress(Fault):
                conversion_us = self.bench.conversion_us(protocol.settle_ms, protocol.measure_ms)
                baseline = replace(baseline, conversion_us=conversion_us)
        return standings, baseline

    def _heats(self, field: Sequence[Entrant], places: int, phase: Phase) -> Sequence[Entrant]:
        """Returns those who go through. Heats are a third of the final's turn, and are never reported."""
        if len(field) <= places:
            return field
        full = self.options.protocol
        brief = replace(full, rounds=min(3, full.rounds), settle_ms=full.settle_ms / 3, measure_ms=full.measure_ms / 3)
        return [placing.entrant for placing in self._race(field, brief, phase)[:places]]

    def _race(self, entrants: Sequence[Entrant], protocol: Protocol, phase: Phase) -> list[Placing]:
        def on_round(fraction: float) -> None:
            self.listener(Progress(self.problem, phase, fraction))

        return race(self.bench, entrants, protocol, self.rng, self._on_fault, on_round)

    def _on_fault(self, entrant: Entrant, fault: Fault) -> None:
        if isinstance(entrant, Kernel):
            self.journal.disqualify(entrant.digest, failed_trial(entrant, fault))
