"""Whether a stored winner's config would give another kernel today. A stale winner still runs."""

import functools
from pathlib import Path
from typing import NamedTuple

from tuner._core.errors import UnsupportedError
from tuner._core.hardware import Gpu
from tuner._core.kernel import Knob
from tuner._core.plan import Plan
from tuner._core.problem import Problem
from tuner._core.results import Result
from tuner._core.support import why_unsupported
from tuner._kernels.compiler import nvrtc
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families import FAMILIES, config_of
from tuner._kernels.families.config import Config
from tuner._kernels.generated import code_digest
from tuner._store import connection
from tuner._store.reader import Reader


class _Stored(NamedTuple):
    """A user's kernel has no `config`. Its files are not at hand, so only the compiler can make it stale."""

    config: Config | None
    source: str
    plan: Plan


class Staleness:
    """Compares the code, options and plan. Many winners share a kernel, so each is read and rendered only once."""

    def __init__(self, store: Reader, templates: Templates) -> None:
        self._store, self._templates = store, templates
        self._stored = functools.cache(self._read)
        self._has_same_code = functools.cache(self._compare)

    def of(self, gpu: Gpu, problem: Problem, kernel_digest: str) -> bool | None:
        """Returns None if there is no NVRTC, since its version is part of the answer."""
        if nvrtc.installed_version() is None:
            return None
        if (stored := self._stored(kernel_digest, gpu.arch)) is None or why_unsupported(problem, gpu):
            return True
        if (config := stored.config) is None:
            return False
        same_code = self._has_same_code(stored.source, config.family, tuple(config.constants(problem).items()))
        return not same_code or config.plan(problem, gpu) != stored.plan

    def _read(self, kernel_digest: str, arch: str) -> _Stored | None:
        """Returns None for a kernel that is stale whatever the problem."""
        kernel = self._store.kernel(kernel_digest)
        try:
            if (kernel.nvrtc_version, kernel.options) != (nvrtc.version(), nvrtc.options_for(arch)):
                return None
        except UnsupportedError:
            return None
        if kernel.variant.family not in FAMILIES:
            return _Stored(None, kernel.source, kernel.plan)
        config = config_of(kernel.variant)
        return _Stored(config, kernel.source, kernel.plan) if config and not config.reject_tiling() else None

    def _compare(self, stored_source: str, family: str, constants: tuple[tuple[str, Knob], ...]) -> bool:
        source = self._templates.render(family, dict(constants))
        return source == stored_source or code_digest(source) == code_digest(stored_source)


def is_stale(database: Path, result: Result, templates: Templates) -> bool | None:
    """Answers for one result, from a database that is not open."""
    with connection.reading(database) as db:
        return Staleness(Reader(db), templates).of(result.gpu, result.problem, result.best.digest)
