"""Made-up results with which to fill a test database."""

from tuner._core.hardware import typical_gpu
from tuner._core.kernel import Kernel, Resources, Variant
from tuner._core.problem import make_problem
from tuner._core.results import Baseline, Pick, Protocol, Status, Timing, Toolchain, Trial
from tuner._kernels.families import Mma
from tuner._store import connection
from tuner._store.writer import Run, Standing, Writer

GPU = typical_gpu("sm_90a")
PROBLEM = make_problem((64, 64, 64))
BASELINE = Baseline(Pick(2, bytes(range(64)), 1024), Timing(12.0, 0.02, 1800, ("power_cap",)))


def kernel(raster=1):
    config = Mma(32, 32, 32, 16, 16, 2, 1, "xor", raster, 128)
    variant = Variant("mma", config.knobs, "hash")
    return Kernel(variant, Resources(64, 8192, 0), "13.0", f"// {raster}", ("-O",), b"\0\1", config.plan(PROBLEM, GPU))


def trial(raster=1):
    return Trial(kernel(raster).variant, Status.OK, "", Resources(64, 8192, 0), 9.5, 1e-3)


def begin(db, problem=PROBLEM, gpu=GPU):
    return Writer(db).begin(
        Run(gpu, problem, {}, 0, Toolchain("580", "13.0", "13.1.1", "0.1"), Protocol(), 3, {"threads": 5})
    )


def store_result(path, problem=PROBLEM, gpu=GPU, trials=3):
    with connection.writing(path) as db:
        recorder = begin(db, problem, gpu)
        recorder.add_trials([trial(raster) for raster in range(1, trials + 1)], 1.0)
        standings = [Standing(kernel(raster), Timing(9.0 + raster, 0.01, None, ()), 1e-3) for raster in (1, 2)]
        return recorder.finish(standings, BASELINE)
