"""What several test modules share."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from tuner._core.hardware import Target
from tuner._core.kernel import Kernel
from tuner._core.results import Status
from tuner._kernels.builder import Builder, compile_threads
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import FAMILIES
from tuner._kernels.pruning import reject_config

ROOT = Path(__file__).resolve().parent.parent
TUNE = [sys.executable, "-m", "tuner"]

# Wider than the built-in spaces, since users bring their own.
KNOBS = {
    "mma": {
        "bm": [16, 32, 48, 64, 96, 128, 256],
        "bn": [16, 32, 64, 96, 128, 256],
        "bk": [32, 64, 128, 256],
        "warp_m": [16, 32, 48, 64],
        "warp_n": [16, 32, 64],
        "stages": [2, 3, 4, 5],
        "unroll": [1, 2, 3],
        "swizzle": ["none", "pad", "xor"],
        "raster": [1, 3, 8],
        "max_registers": [128, 168, 255],
    },
    "wgmma": {
        "bm": [24, 40, 64, 64, 96, 128, 128, 176, 192, 256, 384, 512],
        "bn": [*range(16, 257, 16), 64, 128, 192, 256],
        "bk": [16, 32, 64, 128],
        "stages": [2, 3, 4, 7],
        "unroll": [1, 2, 3],
        "swizzle": ["32B", "64B", "128B"],
        "raster": [1, 3, 8],
        "cluster_m": [1, 1, 2, 3, 4],
        "cluster_n": [1, 1, 2, 3, 4],
        "store_buffers": [0, 1, 2, 3, 4],
        "swap": [0, 1],
        "overlap": ["none", "defer", "pingpong", "pingpong"],
        "split_k": ["none", "none", "even", "stream"],
        "align": [8, 8, 64],
        "evict_first": ["none", "a", "b"],
    },
    "skinny": {
        "bm": [8, 16, 24, 32, 64, 96, 160, 256],
        "bn": [8, 24, 40, 64, 112, 128, 192, 256],
        "bk": [16, 32, 64, 128, 256],
        "stages": [1, 2, 3, 6],
        "swizzle": ["32B", "64B", "128B"],
        "split": [1, 2, 3, 4, 7, 8],
        "evict_first": [0, 1],
        "swap": [0, 1],
        "multicast": [1, 1, 2, 3, 4, 8],
        "teams": [1, 1, 2, 3, 4],
        "norm_pass": [0, 1],
    },
    "gemv": {
        "bm": [8, 16, 24, 32],
        "bn": [8, 16, 24, 40, 64],
        "bk": [32, 64, 96, 256],
        "warps": [1, 3, 4, 16],
        "evict_first": [0, 1],
    },
    "qgemv": {
        "bm": [8, 16, 24],
        "bn": [16, 32, 48],
        "bk": [64, 128, 192, 256],
        "warps": [1, 3, 4, 8],
        "evict_first": [0, 1],
        "parts": [1, 2],
    },
    "simt": {
        "bm": [32, 64, 96, 128],
        "bn": [16, 32, 64, 96, 128],
        "bk": [4, 8, 12, 16, 32],
        "thread_m": [4, 8, 12],
        "thread_n": [4, 8, 16],
        "raster": [1, 3, 8],
        "max_registers": [168, 255],
    },
}


# Options of wgmma that suit too few configs for a plain sample to meet them.
RARE_OPTIONS = {
    "tail": {"swap": [1], "tail": [16, 32, 48], "bm": [32, 64, 96, 144, 192], "bn": [64, 128, 256]},
    "twin": {"overlap": ["twin"], "split_k": ["none"], "bm": [64, 128]},
    "cluster_k": {"cluster_k": [2, 3, 4, 8], "cluster_m": [1], "cluster_n": [1], "store_buffers": [0]}
    | {"overlap": ["none"], "split_k": ["none"], "bn": [48, 64, 128, 192, 256]},
    "staged_scales": {"staged_scales": [1], "swap": [0], "bn": [32, 64, 128], "bk": [64, 128]},
}


def sample_configs(family, problem, gpu, count, **changes):
    """None, if the family is unsuited to the problem."""
    if FAMILIES[family].reject_family(problem, gpu):
        return []
    rng, configs = random.Random(f"{family} {problem}"), []
    while len(configs) < count:
        knobs = {knob: rng.choice(values) for knob, values in (KNOBS[family] | changes).items()}
        if family != "simt":  # the depths listed are for 16-bit operands
            knobs["bk"] = knobs["bk"] * 2 // problem.element_bytes
        config = FAMILIES[family](**knobs)
        if config not in configs and reject_config(config, problem, Target(gpu)) is None:
            configs.append(config)
    return configs


def build_all(configs, problem, gpu, templates=None):
    """The kernels that survive pruning. None may fail to compile."""
    builder = Builder(Templates(templates), Target(gpu))
    with compile_threads() as pool:
        built = list(pool.map(lambda config: builder.build(config, problem), configs))
    assert [trial for trial in built if getattr(trial, "status", None) is Status.COMPILE_ERROR] == []
    return [kernel for kernel in built if isinstance(kernel, Kernel)]


def edited_templates(folder, old, new, name="mma.cu.j2"):
    text = (ROOT / "templates" / name).read_text()
    assert text.count(old) == 1
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text.replace(old, new))
    return folder


def write_space(path, family="mma", **knobs):
    path.write_text(f"[{family}]\n" + "".join(f"{knob} = {json.dumps(values)}\n" for knob, values in knobs.items()))
    return path


def small_space(path, **knobs):
    """One mma config that compiles quickly, times whatever `knobs` adds."""
    tile = {"bm": 32, "bn": 32, "bk": 32, "warp_m": 16, "warp_n": 16, "stages": 2, "unroll": 1}
    return write_space(path, **tile | {"swizzle": "xor", "raster": 1, "max_registers": 128} | knobs)


def tune(*arguments, cwd=ROOT, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | environment
    command = [*TUNE, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=300)


def tune_json(*arguments, **options):
    done = tune(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def sql(database, query, *parameters):
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        return connection.execute(query, parameters).fetchall()


def count_trials(database):
    """Zero until a tuner that is starting up has made the table."""
    try:
        return sql(database, "SELECT count(*) FROM trials")[0][0] if database.exists() else 0
    except sqlite3.OperationalError:
        return 0


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, limit_s=90):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def cuda_include():
    from cuda.pathfinder import find_nvidia_header_directory

    return find_nvidia_header_directory("cudart")


def loaded_driver():
    """Linking to the driver that this process has loaded needs no toolkit's stub."""
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcuda.so" in line)
