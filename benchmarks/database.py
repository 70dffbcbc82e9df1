"""Times the commands that read, and loading a bundle, on a database of a million trials. It needs no GPU.

python -m benchmarks.database

The database is made of copies of tuning.db's runs under other values of M, and is thrown away.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from tuner._core.files import data_path
from tuner._deploy.bundle.manifest import pack
from tuner._deploy.bundle.reading import read_bundle
from tuner._deploy.bundle.writing import write_bundle
from tuner._store import connection, merging

_TRIALS = 1_000_000
_TUNE = "-m", "tuner"
_COMMANDS = (
    *("db list", "db list --sort speedup", "db list --json", "db show --shape 16x4096x4096"),
    *("lookup --shape 16x4096x4096 --gpu H200", "db prune"),
)
_LOAD = "import sys; from tuner.runtime import load; load(sys.argv[1]).lookup(16, 4096, 4096, gpu='H200')"


def fill(path: Path) -> None:
    with connection.snapshot(data_path("tuning.db")) as source, connection.writing(path) as target:
        trials = 0
        while trials < _TRIALS:
            trials += merging.merge(target, source, "copy").trials
            source.execute("UPDATE problems SET m = m + 100003")
            source.execute("UPDATE runs SET uid = hex(randomblob(16))")


def separate_kernels(bundle: Path, out: Path) -> None:
    """The worst case for loading: a bundle in which no two entries share a kernel."""
    entries = [
        replace(entry, kernel=replace(entry.kernel, source=f"{entry.kernel.source}// {number}\n"))
        for number, entry in enumerate(read_bundle(bundle))
    ]
    write_bundle(out, pack(entries, {}))


def run(*arguments: object) -> tuple[float, float]:
    """The seconds that Python takes with these arguments, and its peak memory in MB."""
    start = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


def measure(name: str, *arguments: object, repeats: int = 3) -> None:
    seconds, megabytes = sorted(run(*arguments) for _ in range(repeats))[repeats // 2]
    print(f"| {name} | {seconds:.2f} | {megabytes:.0f} |", flush=True)


def in_another_process(function: Callable[..., None], *arguments: Path) -> None:
    """A child's peak memory counts its parent's, so the parent must stay small."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, shared, separate = (Path(folder, name) for name in ("large.db", "shared", "separate"))
        in_another_process(fill, path)
        counts = "SELECT (SELECT count(*) FROM trials), (SELECT count(*) FROM winners)"
        print("{:,} trials, {:,} winners\n".format(*sqlite3.connect(path).execute(counts).fetchone()))
        print("| Command | Seconds | Peak memory, MB |\n|---|---|---|")
        for words in _COMMANDS:
            measure(f"`tune {words}`", *_TUNE, *words.split(), "--db", path)
        export = "export", "--format", "bundle", "--out", shared, "--db", path
        measure("`tune export --format bundle`", *_TUNE, *export, repeats=1)
        in_another_process(separate_kernels, shared, separate)
        for bundle in (shared, separate):
            lookup = "lookup", "--shape", "16x4096x4096", "--gpu", "H200", "--bundle", bundle
            measure(f"`tune lookup --bundle`, {bundle.name} kernels", *_TUNE, *lookup)
            measure(f"`load`, {bundle.name} kernels", "-c", _LOAD, bundle)
        measure("`tune db prune --yes`", *_TUNE, "db", "prune", "--yes", "--db", path, repeats=1)


if __name__ == "__main__":
    main()
