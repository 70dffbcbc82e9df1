"""Renders kernel templates, the user's ahead of the built-in ones."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jinja2
import jinja2.meta

from tuner._core.arguments import ARGUMENTS, EXTRAS
from tuner._core.errors import InputError
from tuner._core.files import data_path
from tuner._core.text import read_text
from tuner._kernels.compiler.cache import TemplateCache
from tuner._kernels.compiler.former_names import FORMER_FILES, MOVED_FILES, with_current_identifiers


class Templates:
    """Each file is read once. A pickled copy carries those read so far, so it works where the files are not."""

    def __init__(self, override: Path | None = None, files: Mapping[str, tuple[Path, str]] | None = None) -> None:
        self._override = override
        self._files = dict(files or {})
        self._hashes: dict[str, str] = {}
        # Jinja's usual `{%` collides with PTX operand lists, so statements hide in C++ comments.
        self._environment = jinja2.Environment(
            loader=jinja2.FunctionLoader(self._guarded),
            bytecode_cache=TemplateCache(),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            line_statement_prefix="//%",
            block_start_string="/*%",
            block_end_string="%*/",
        )
        self._environment.globals["extras"] = tuple((name, ARGUMENTS[name].kernel_type) for name in EXTRAS)

    def __reduce__(self) -> tuple[type["Templates"], tuple[object, ...]]:
        return Templates, (self._override, self._files)

    def require_overridden(self, families: Iterable[str]) -> None:
        """A directory that changes nothing is a mistake, and tuning on regardless would hide it."""
        if self._override is None:
            return
        names = [name for family in families for name in self._sources(family)]
        if not any(map(self._overriding_path, names)):
            raise InputError(
                f"{self._override} holds none of the templates in use, such as {names[0]}. "
                f"Copy one there from {data_path('templates')} and edit it."
            )

    def hash(self, family: str) -> str:
        """Returns a hash of the text of the family's template and of all that it includes."""
        if family not in self._hashes:
            self._hashes[family] = hashlib.sha256(repr(sorted(self._sources(family).items())).encode()).hexdigest()[:16]
        return self._hashes[family]

    def render(self, family: str, constants: Mapping[str, object]) -> str:
        name = f"{family}.cu.j2"
        try:
            return self.render_file(name, constants, set())
        except InputError:
            raise
        except Exception as error:  # a template's expressions can raise anything
            raise self._broken(name, error) from None

    def render_file(self, name: str, constants: Mapping[str, object], included: set[str]) -> str:
        """`included` has the headers of common/ that the source has already, and gains those that this brings."""

        def is_first_inclusion(header: str) -> bool:
            is_first = header not in included
            included.add(header)
            return is_first

        return self._environment.get_template(name).render(constants, is_first_inclusion=is_first_inclusion)

    def references(self, text: str) -> list[str]:
        """Returns the files that a template's text includes or imports."""
        return list(filter(None, jinja2.meta.find_referenced_templates(self._environment.parse(text))))

    def _overriding_path(self, name: str) -> Path | None:
        """Returns the user's file for this template, under today's name or else under its former one."""
        if self._override is None:
            return None
        paths = (self._override / spelling for spelling in (name, FORMER_FILES.get(name, name)))
        return next(filter(Path.is_file, paths), None)

    def _path(self, name: str) -> Path:
        if name in self._files:
            return self._files[name][0]
        return self._overriding_path(name) or data_path("templates") / name

    def _text(self, name: str) -> str | None:
        if name not in self._files:
            if not (path := self._path(name)).is_file():
                return None
            built_in = path.is_relative_to(data_path("templates"))
            self._files[name] = path, path.read_text("utf-8") if built_in else with_current_identifiers(read_text(path))
        return self._files[name][1]

    def _guarded(self, name: str) -> tuple[str, str, Callable[[], bool]] | None:
        """Loads a file for Jinja. A header of common/ renders only the first time that a kernel includes it."""
        name = MOVED_FILES.get(name, name)
        if (text := self._text(name)) is None:
            return None
        if name.startswith("common/") and (data_path("templates") / name).is_file():
            text = f"//% if is_first_inclusion({name!r})\n{text.rstrip()}\n//% endif\n"
        return text, str(self._path(name)), lambda: True

    def _sources(self, family: str) -> dict[str, str]:
        sources: dict[str, str] = {}
        waiting = [f"{family}.cu.j2"]
        while waiting:
            name = waiting.pop()
            name = MOVED_FILES.get(name, name)
            if name in sources:
                continue
            if (text := self._text(name)) is None:
                raise self._broken(f"{family}.cu.j2", jinja2.TemplateNotFound(name))
            sources[name] = text
            try:
                waiting += self.references(text)
            except jinja2.TemplateSyntaxError as error:
                raise self._broken(name, error) from None
        return sources

    def _broken(self, name: str, error: Exception) -> InputError:
        place, cause = str(self._path(name)), str(error)
        if isinstance(error, jinja2.TemplateSyntaxError):
            place, cause = f"{place}, line {error.lineno},", str(error.message)
        elif isinstance(error, jinja2.TemplateNotFound):
            cause = f"it includes {error.name}, which does not exist"
        return InputError(f"The template {place} is broken: {cause.rstrip('.')}. Fix it, or leave out --templates.")
