"""Times the commands that read, on a database of a million trials. It needs no GPU.

python -m benchmarks.database

The database is made of copies of tuning.db's runs under other values of M, and is thrown away.
"""

import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tuner._files import data_path
from tuner._store import connection, merging

_TRIALS = 1_000_000
_COMMANDS = "list", "list --sort speedup", "list --json", "show --shape 16x4096x4096"


def fill(path: Path) -> None:
    with connection.snapshot(data_path("tuning.db")) as source, connection.writing(path) as target:
        trials = 0
        while trials < _TRIALS:
            trials += merging.merge(target, source, "copy").trials
            source.execute("UPDATE problems SET m = m + 100003")
            source.execute("UPDATE runs SET uid = hex(randomblob(16))")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fill(path := Path(folder) / "large.db")
        counts = "SELECT (SELECT count(*) FROM trials), (SELECT count(*) FROM winners)"
        print("{:,} trials, {:,} winners\n".format(*sqlite3.connect(path).execute(counts).fetchone()))
        print("| Command | Seconds |\n|---|---|")
        for words in _COMMANDS:
            command, times = [sys.executable, "-m", "tuner", "db", *words.split(), "--db", str(path)], []
            for _ in range(3):
                start = time.monotonic()
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
                times.append(time.monotonic() - start)
            print(f"| `tune db {words}` | {sorted(times)[1]:.2f} |")


if __name__ == "__main__":
    main()
