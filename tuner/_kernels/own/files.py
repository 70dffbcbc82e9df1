"""Gathers a kernel's source files."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2

from tuner._core.errors import InputError
from tuner._core.files import data_path
from tuner._core.text import read_text
from tuner._kernels.compiler.templates import Templates

MAX_FILES = 100
MAX_LINES = 100_000
JINJA_SUFFIX = ".j2"
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"(?P<quoted>[^"\n]+)"|<)', re.MULTILINE)
# Jinja's statements look like comments, and are not.
_COMMENT = re.compile(r"//(?!%)[^\n]*|/\*(?!%).*?(?:\*/|\Z)", re.DOTALL)


def is_ours(name: str) -> bool:
    return name.startswith("common/") and (data_path("templates") / name).is_file()


def beside(includer: str, name: str) -> str:
    """Returns the path, from the kernel's folder, that an `#include` in quotes names."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(includer), name))


def read_sources(definition: Path, template: str) -> dict[str, str]:
    """Returns the template, and then each of the user's files that it includes."""
    folder, template = definition.parent, posixpath.normpath(template)
    if "\0" in template or not _is_file(folder / template):
        raise InputError(f"{definition}: its template, {str(folder / template)[:200]!r}, is not a file. Mend the name.")
    files: dict[str, str] = {}
    waiting = [(template, template.endswith(JINJA_SUFFIX))]
    while waiting:
        name, is_jinja = waiting.pop()
        if name in files or not _is_file(folder / name):  # it may be ours, or the toolkit's
            continue
        files[name] = text = read_text(folder / name)
        if len(files) > MAX_FILES or sum(other.count("\n") for other in files.values()) > MAX_LINES:
            raise InputError(f"{definition}: its source has over {MAX_FILES} files or {MAX_LINES:,} lines. Use less.")
        waiting += ((beside(name, found["quoted"]), False) for found in INCLUDE.finditer(text) if found["quoted"])
        waiting += ((other, True) for other in (_jinja_references(folder / name, text) if is_jinja else ()))
    return files


def mentioned_words(files: Mapping[str, str]) -> set[str]:
    """Returns every word of the code, with those of the headers of common/ that it names."""
    texts = [_COMMENT.sub(" ", text) for text in files.values()]
    headers = {name for text in texts for name in re.findall(r'"(common/[\w/.]{1,80})"', text) if is_ours(name)}
    expressions = (x for name in headers for x in re.findall(r"{{.*?}}", (data_path("templates") / name).read_text()))
    return {word for text in (*texts, *expressions) for word in re.findall(r"\w+", text)}


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False


def _jinja_references(path: Path, text: str) -> list[str]:
    try:
        return Templates().references(text)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {str(error.message).rstrip('.')}. Mend the Jinja there.") from None
