"""Checks that every winner of a database compiles to the same machine code and plan as at another commit.

    python scripts/same_machine_code.py COMMIT [--db PATH]

Run it after reorganising the templates or the families. It needs no GPU. It lists the winners that differ, which
should be raced before they are trusted, and exits 1 if there are any.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

_ROOT = Path(__file__).resolve().parent.parent
# The instructions of a cubin, and its banks of parameters and constants. Bank 4 is left out: it lists the address of
# every constexpr, used or not.
_RUN_SECTIONS = ".text.", *(f".nv.constant{bank}" for bank in range(4))
# Runs in either checkout, whose modules may be arranged differently. It writes a cubin and a plan for each winner.
_COMPILE = """
import importlib, json, pathlib, sys
from concurrent.futures import ThreadPoolExecutor

def find(name):
    for path in sorted(pathlib.Path("tuner").rglob("*.py")):
        if any(f"\\n{word} {name}{mark}" in path.read_text() for word in ("def", "class") for mark in "(:"):
            module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
            return getattr(importlib.import_module(module), name)

config_of, templates, out = find("config_of"), find("Templates")(), pathlib.Path(sys.argv[2])
compile_cached, options_for = find("compile_cached"), find("options_for")
with find("reading")(pathlib.Path(sys.argv[1])) as db:
    winners = find("Reader")(db).winners()

def write(winner):
    config, name = config_of(winner.best.variant), f"{winner.problem} on {winner.gpu.name}"
    source = templates.render(config.family, config.constants(winner.problem))
    (out / f"{name}.cubin").write_bytes(compile_cached(source, options_for(winner.gpu.arch)).cubin)
    (out / f"{name}.json").write_text(json.dumps(config.plan(winner.problem, winner.gpu).to_json()))

with ThreadPoolExecutor() as pool:
    list(pool.map(write, winners))
"""


def _compile(checkout: Path, database: Path, out: Path) -> dict[str, object]:
    """Returns what runs for each winner: its plan, and a hash of each section of machine code."""
    out.mkdir()
    subprocess.run([sys.executable, "-c", _COMPILE, database, out], cwd=checkout, check=True)
    found: dict[str, object] = {}
    for path in out.glob("*.cubin"):
        with path.open("rb") as file:
            sections = [x for x in ELFFile(file).iter_sections() if x.name.startswith(_RUN_SECTIONS)]
            code = {section.name: hashlib.sha256(section.data()).hexdigest() for section in sections}
        found[path.stem] = code, json.loads(path.with_suffix(".json").read_text())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--db", type=Path, help="default: that commit's tuning.db, whose schema both sides can read")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.run(["git", "archive", chosen.commit], cwd=_ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        database = (chosen.db or folder / "tuning.db").resolve()
        before, after = _compile(folder, database, folder / "before"), _compile(_ROOT, database, folder / "after")
    differing = sorted(name for name in before if before[name] != after[name])
    print(*differing, f"{len(before) - len(differing)} of {len(before)} winners are the same.", sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
