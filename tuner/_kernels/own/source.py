"""Turns a kernel's files into one source that stands alone, and remembers where each of its lines came from."""

import functools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import jinja2.ext
from jinja2.lexer import Token, TokenStream

from tuner._core.errors import InputError
from tuner._core.kernel import Knob
from tuner._core.problem import Problem
from tuner._kernels.compiler.templates import Templates
from tuner._kernels.families.constants import problem_constants
from tuner._kernels.own.definition import Definition
from tuner._kernels.own.files import INCLUDE, JINJA_SUFFIX, MAX_LINES, beside, is_ours

# Jinja's name for a user's file starts with this.
_OWN = "own:"
_MARK = re.compile("\x01([^\x01\x02]*):([0-9]+)\x02")
_PRAGMA_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)


class Line(NamedTuple):
    """`file` is None for a line that the user did not write."""

    text: str
    file: str | None = None
    number: int = 0


class _Marking(jinja2.ext.Extension):
    """Puts the file and the line in front of each line of a user's text, so that they survive loops and conditions."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        is_own = (stream.filename or "").startswith(_OWN)
        for token in stream:
            if is_own and token.type == "data":
                lines = enumerate(token.value.split("\n"), token.lineno)
                marked = (_marked(text, f"\x01{stream.name}:{number}\x02") for number, text in lines)
                token = token._replace(value="\n".join(marked))
            yield token


def _marked(text: str, mark: str) -> str:
    """The mark follows any indentation, so that Jinja's trimming works as usual."""
    rest = text.lstrip()
    return text.removesuffix(rest) + mark + rest if rest else text


class _OwnTemplates(Templates):
    def __init__(self, own: Mapping[str, str]) -> None:
        super().__init__()
        self._own = own
        self._environment.add_extension(_Marking)

    def _guarded(self, name: str) -> tuple[str, str, Callable[[], bool]] | None:
        return (self._own[name], _OWN + name, lambda: True) if name in self._own else super()._guarded(name)


@functools.lru_cache(maxsize=8)
def _templates_of(definition: Definition) -> Templates:
    return _OwnTemplates(definition.files)


class Source:
    """Plain CUDA gets the knobs and constants as macros. A Jinja template gets them as its variables."""

    def __init__(self, definition: Definition, named: Mapping[str, Knob], problem: Problem) -> None:
        self._definition, self._constants = definition, problem_constants(problem) | dict(named)
        self._rendered: set[str] = set()
        self._once: set[str] = set()
        is_jinja, name = definition.template.endswith(JINJA_SUFFIX), definition.template
        self._macros = {} if is_jinja else named
        self.lines = [] if is_jinja else [*map(Line, _problem_macros(problem)), *self._definitions()]
        self._expand(self._render(name) if is_jinja else self._plain(name), [name])

    def _definitions(self) -> list[Line]:
        return [Line(f"#define {name} {value}") for name, value in self._macros.items()]

    def _plain(self, name: str) -> list[Line]:
        return [Line(text, name, number) for number, text in enumerate(self._definition.files[name].split("\n"), 1)]

    def _render(self, name: str) -> list[Line]:
        try:
            text = _templates_of(self._definition).render_file(name, self._constants, self._rendered)
        except Exception as error:  # a template's expressions can raise anything
            frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename.startswith(_OWN)]
            file, line = (frames[-1].filename.removeprefix(_OWN), f":{frames[-1].lineno}") if frames else (name, "")
            cause = f"{error.name} does not exist" if isinstance(error, jinja2.TemplateNotFound) else str(error)
            raise InputError(f"{self._definition.path.parent / file}{line}: {cause.rstrip('.')}.") from None
        marks = ((line, _MARK.search(line)) for line in text.split("\n"))
        return [Line(_MARK.sub("", line), mark[1], int(mark[2])) if mark else Line(line) for line, mark in marks]

    def _expand(self, lines: Sequence[Line], including: Sequence[str]) -> None:
        """Headers that are not the user's are kept from the knobs' macros, whose names they may well use."""
        for line in lines:
            if len(self.lines) > 2 * MAX_LINES:
                raise InputError(f"{self._definition.path}: its source grows past {2 * MAX_LINES:,} lines. Use less.")
            if not (found := INCLUDE.match(line.text)):
                self.lines.append(line._replace(text=_PRAGMA_ONCE.sub("", line.text)))
            elif (own := beside(line.file or "", found["quoted"] or "")) in self._definition.files:
                if own not in including and own not in self._once:
                    self._once |= {own} if _PRAGMA_ONCE.search(self._definition.files[own]) else set()
                    self._expand(self._plain(own), [*including, own])
            else:
                self.lines += [Line(f"#undef {name}") for name in self._macros]
                self.lines += self._render(found["quoted"]) if is_ours(found["quoted"] or "") else [line]
                self.lines += self._definitions()


def _problem_macros(problem: Problem) -> Iterator[str]:
    for field in ("dtype", "out_dtype", "layout", "scaling"):
        yield f"#define GEMM_{field.upper()}_{getattr(problem, field).upper()} 1"
    yield from (f"#define GEMM_EPILOGUE_{term.upper()} 1" for term in sorted(problem.terms))
    if problem.batch > 1:
        yield "#define GEMM_BATCHED 1"
