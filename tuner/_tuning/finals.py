"""From screened kernels to a verdict: heats narrow the field, a final chooses, and a fresh race gives the figures."""

import contextlib
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tuner._core.formats import FP8
from tuner._core.kernel import Kernel
from tuner._core.problem import Problem
from tuner._core.results import Baseline, Pick, Protocol
from tuner._measure.bench import Bench, Entrant, Fault
from tuner._measure.race import Placing, race
from tuner._measure.stopping import StoppingRule, margin, never, order_is_known, ratios_are_known
from tuner._store.writer import Confirmation, Standing
from tuner._tuning.journal import Journal
from tuner._tuning.options import Options
from tuner._tuning.progress import Listener, Phase, Progress
from tuner._tuning.search import failed_trial

_FINAL_PICKS = 2
# A pick that screens this much slower than the best cannot win: sustained load moves the order by a few percent.
_HOPELESS = 1.15


def heats_protocol(full: Protocol) -> Protocol:
    return full.shortened(1 / 3, rounds=3)


def final_protocol(full: Protocol) -> Protocol:
    return full.shortened(1 / 2, rounds=4)


def judge(placings: Sequence[Placing]) -> tuple[list[Standing], Baseline | None]:
    """Returns our kernels' standings, each with its margin against the fastest of cuBLASLt's picks, and that pick."""
    picks = [
        (placing, Baseline(placing.entrant, placing.timing))
        for placing in placings
        if isinstance(placing.entrant, Pick)
    ]
    theirs, baseline = picks[0] if picks else (None, None)
    standings = [
        Standing(entrant, timing, error, margin=margin(rounds_us, theirs.rounds_us) if theirs else None)
        for entrant, timing, error, rounds_us in placings
        if isinstance(entrant, Kernel)
    ]
    return standings, baseline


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

    @property
    def protocol(self) -> Protocol:
        return self.options.protocol.suited_to(self.problem)

    def best_picks(self, picks: Sequence[Pick], places: int = _FINAL_PICKS) -> list[Pick]:
        field = self._heats(contending_picks(self.bench, picks), places, "baseline")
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
        placings = self.race([*everyone.values(), *picks], final_protocol(self.protocol), "final", order_is_known)
        standings, baseline = judge(placings)
        # The best of several is lucky, so a margin from this race would promise too much.
        return [x._replace(in_scope=x.kernel.digest in in_scope, margin=None) for x in standings], baseline

    def confirm(self, kernel: Kernel, picks: Sequence[Pick]) -> Confirmation | None:
        """Races one kernel against cuBLASLt, for the figures that are reported. None means that the kernel failed."""
        protocol = self.protocol
        standings, baseline = judge(self.race([kernel, *picks], protocol, "confirming", ratios_are_known))
        if not standings:
            return None
        (standing,) = standings
        if protocol.interleaved:
            times_us = self._back_to_back_us([kernel, baseline.pick] if baseline else [kernel])
            if kernel not in times_us:
                return None
            standing = standing._replace(timing=replace(standing.timing, back_to_back_us=times_us[kernel]))
            if baseline:
                baseline = replace(
                    baseline, timing=replace(baseline.timing, back_to_back_us=times_us.get(baseline.pick))
                )
        if baseline and self.problem.out_dtype in FP8:
            with contextlib.suppress(Fault):
                conversion_us = self.bench.conversion_us(protocol.settle_ms, protocol.measure_ms)
                baseline = replace(baseline, conversion_us=conversion_us)
        return Confirmation(protocol, standing, baseline)

    def race(self, entrants: Sequence[Entrant], protocol: Protocol, phase: Phase, stop: StoppingRule) -> list[Placing]:
        def on_round(fraction: float) -> None:
            self.listener(Progress(self.problem, phase, fraction))

        return race(self.bench, entrants, protocol, self.rng, self._on_fault, on_round, stop)

    def _back_to_back_us(self, entrants: Sequence[Entrant]) -> dict[Entrant, float]:
        """The card has rested while the race was verified, so the first turn settles for as long as a warm-up.

        The turns go there and back, which cancels what drift is left.
        """
        brief = heats_protocol(self.protocol)
        times: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
        for turn, entrant in enumerate([*entrants, *reversed(entrants)]):
            settle_ms = brief.settle_ms if turn else 2 * self.protocol.settle_ms
            try:
                if entrant in times:
                    times[entrant].append(self.bench.back_to_back_us(entrant, settle_ms, brief.measure_ms))
            except Fault as fault:
                del times[entrant]
                self._on_fault(entrant, fault)
        return {entrant: statistics.mean(taken) for entrant, taken in times.items()}

    def _heats(self, field: Sequence[Entrant], places: int, phase: Phase) -> Sequence[Entrant]:
        """Returns those who go through. The times of heats are never reported."""
        if len(field) <= places:
            return field
        return [placing.entrant for placing in self.race(field, heats_protocol(self.protocol), phase, never)[:places]]

    def _on_fault(self, entrant: Entrant, fault: Fault) -> None:
        if isinstance(entrant, Kernel):
            self.journal.disqualify(entrant.digest, failed_trial(entrant, fault))
