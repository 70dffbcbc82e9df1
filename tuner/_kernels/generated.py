"""What a config turns into before it is compiled, and when two such things are the same kernel."""

import functools
import hashlib
import json
import re
from typing import NamedTuple

from tuner._core.plan import Plan

_STRING_OR_COMMENT = re.compile(r'(?=["/])(?:("[^"\\\n]*(?:\\.[^"\\\n]*)*")|//[^\n]*|/\*.*?\*/)', re.DOTALL)
_DIRECTIVE = re.compile(r"\n[ \t]*#[^\n]*")


class Generated(NamedTuple):
    """With the version of NVRTC, this decides the machine code and how it is launched."""

    source: str
    options: tuple[str, ...]
    plan: Plan

    @property
    def fingerprint(self) -> str:
        """A hash that ignores the source's comments and spacing. It is stored as the `template_hash`."""
        identity = json.dumps([code_digest(self.source), self.options, self.plan], default=vars)
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


def code_digest(source: str) -> str:
    """Hashes CUDA source without its comments, indentation or line breaks, except those that end a directive."""
    source = source.replace("\\\n", "")
    # Kernels share most of their paragraphs. Only a block comment can span two.
    paragraphs = [source] if "/*" in source else source.split("\n\n")
    return hashlib.sha256(" ".join(filter(None, map(_bare_code, paragraphs))).encode()).hexdigest()


@functools.lru_cache(maxsize=4096)
def _bare_code(text: str) -> str:
    code = " ".join(filter(None, _STRING_OR_COMMENT.split(text)))
    return " ".join(_DIRECTIVE.sub(lambda directive: f"{directive[0]} \0", f"\n{code}").split())
