"""Makes a default dry run for every architecture and type, and fails if any keeps under three quarters.

    python scripts/dry_runs.py [--arch sm_89 ...] [--shape MxNxK ...]

It needs no GPU. A run compiles 16 kernels, so all of them take about an hour on two cores.
"""

import argparse
import itertools
import sys
from typing import Any

from tuner._core.formats import OPERAND_DTYPES
from tuner._core.hardware import ARCHITECTURES, typical_gpu
from tuner._core.problem import make_problem, parse_shape
from tuner._core.support import why_unsupported
from tuner._tuning.dry_run import dry_run
from tuner._tuning.options import Options, Recipe

_SHAPES = "16x4096x4096", "1024x4096x4096"
_KINDS: list[dict[str, Any]] = [
    *({"dtype": dtype} for dtype in OPERAND_DTYPES),
    {"dtype": "e4m3", "scaling": "block"},
    {"dtype": "e4m3", "fast_accum": True},
    {"weights": "int4"},
    {"weights": "int4", "dtype": "int8"},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=ARCHITECTURES)
    parser.add_argument("--shape", nargs="+", default=_SHAPES)
    chosen, recipe, poor = parser.parse_args(), Recipe(Options()), 0
    for arch, shape, kind in itertools.product(chosen.arch, chosen.shape, _KINDS):
        problem, gpu = make_problem(parse_shape(shape), **kind), typical_gpu(arch)
        if not why_unsupported(problem, gpu):
            run = dry_run(problem, gpu, recipe, lambda _: None)
            poor += (is_poor := 4 * len(run.kept) < 3 * run.compiled)
            print(f"{gpu.arch:7} {problem!s:40} {len(run.kept):2} of {run.compiled}{'  too few' * is_poor}", flush=True)
    sys.exit(f"{poor} dry runs kept too few." if poor else 0)


if __name__ == "__main__":
    main()
