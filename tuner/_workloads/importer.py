"""Reads a workload, choosing the importer by what the file holds."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tuner._core.errors import InputError
from tuner._core.formats import parse_dtype
from tuner._core.text import open_text
from tuner._workloads import cublaslt, document, hub, huggingface, table, tunableop
from tuner._workloads.huggingface import Deployment
from tuner._workloads.lines import Line, LineError, numbered_lines
from tuner._workloads.workload import REMEMBERED, Found, Skip, Use, Workload

# In lines and in characters: the head, which is held while the format is chosen, and how much further a log may
# begin. On standard output it follows the program's own lines, of which each update of a progress bar is one.
_HEAD = 10_000, 2 * 2**20
_BEFORE_A_LOG = 1_000_000, 256 * 2**20
_TITLE_LINES = 50
_MODEL = "a model's config"
_LOG = "a cuBLASLt log"
_JSON = re.compile(r'\s*(\{|\[\s*[\[\]{"])')
_FORMATS = "a model's config.json, a TunableOp file, a cuBLASLt log, or CSV or JSON with m, n and k"


def read_workload(
    path: Path,
    deployment: Deployment | None = None,
    *,
    dtype: str | None = None,
    bucket: bool = False,
    lossless: bool = False,
) -> Workload:
    """`dtype` replaces the types that the file gives."""
    dtype = dtype if dtype is None else parse_dtype(dtype)
    if path.is_dir() and not (path := path / "config.json").exists():
        raise InputError(f"The folder {path.parent} has no config.json. Name a model's folder, or a file.")
    is_remote = hub.is_hub_id(path, is_model=bool(deployment and deployment.framework))
    file = hub.fetch_config(str(path)) if is_remote else path
    folder = file.parent if file.name == "config.json" else None
    with open_text(file) as text:
        try:
            source, found = _choose(numbered_lines(text), folder, deployment or Deployment(), dtype)
            if deployment and source != _MODEL:
                if not deployment.spans or deployment.ranks > 1 or not deployment.fused or deployment.framework:
                    raise InputError(
                        f"It is {source}. --tp, --for, --fuse, --unfused and a list of --tokens are only for {_MODEL}. "
                        "A range such as --tokens 1..8192 replaces every M in any file."
                    )
                found = _over_spans(found, deployment.spans)
            workload = Workload(source, bucket=bucket, dtype=dtype, lossless=lossless)
            for item in found:
                if isinstance(item, Use):
                    workload.add(item)
                elif isinstance(item, Skip):
                    workload.skip(item)
                else:
                    workload.notes[item.text] = None
            _require_problems(workload)
        except InputError as error:
            raise InputError(f"{path}{',' if isinstance(error, LineError) else ':'} {error}") from None
    return workload


def _over_spans(found: Iterator[Found], spans: Sequence[tuple[int, int]]) -> Iterator[Found]:
    @functools.lru_cache(REMEMBERED)
    def ranges(use: Use) -> list[Use]:
        return [use._replace(problem=replace(use.problem, m=last), first_m=first) for first, last in spans]

    for item in found:
        yield from ranges(item) if isinstance(item, Use) else [item]


def _choose(
    lines: Iterator[Line], folder: Path | None, deployment: Deployment, dtype: str | None
) -> tuple[str, Iterator[Found]]:
    head = list(_first(lines, *_HEAD))
    whole = itertools.chain(head, lines)
    filled = [(number, text) for number, text in head if text.strip()]
    if any(cublaslt.recognises(text) for _, text in filled):
        return _LOG, cublaslt.read(whole)
    if _JSON.match("".join(text for _, text in filled[:2])):
        parsed = document.parse(whole)
        if huggingface.recognises(parsed):
            return _MODEL, huggingface.read(parsed, folder, deployment, dtype)
        if document.recognises(parsed):
            return "a list of problems", document.read(parsed)
        raise InputError('This JSON has no "model_type", as a model\'s config does, and is no list of problems.')
    if header := table.find_header(filled[:_TITLE_LINES]):
        return "a table", table.read(whole, header)
    if any(tunableop.recognises(text) for _, text in filled[:_TITLE_LINES]):
        return "a TunableOp file", tunableop.read(whole)
    if start := next((line for line in _first(lines, *_BEFORE_A_LOG) if cublaslt.recognises(line[1])), None):
        return _LOG, cublaslt.read(itertools.chain([start], lines))
    raise _unrecognised(filled)


def _first(lines: Iterator[Line], count: int, characters: int) -> Iterator[Line]:
    for line in itertools.islice(lines, count):
        yield line
        if (characters := characters - len(line[1])) < 0:
            return


def _unrecognised(filled: Sequence[Line]) -> InputError:
    if not filled:
        return InputError(f"It is empty. Give {_FORMATS}.")
    number, text = filled[0]
    return LineError(number, f"{text.strip()[:60]!r} begins no known format, and no header follows. Give {_FORMATS}.")


def _require_problems(workload: Workload) -> None:
    if workload.groups:
        return
    if workload.skipped:
        raise InputError(f"Every row was skipped, the first because {next(iter(workload.skipped))}.")
    if workload.source == _LOG:
        raise InputError("It has no [Trace] line of a product. Record it with CUBLASLT_LOG_LEVEL=2.")
    raise InputError(f"It is {workload.source} with no rows. Add one for each shape.")
