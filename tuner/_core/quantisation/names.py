"""The names that a layer goes by, and the ways in which configs list layers."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from tuner._core.errors import InputError

_PREFIXES = "model.", "model.language_model.", "language_model.model.", ""
_BLOCK = re.compile(rf"(?:{'|'.join(map(re.escape, _PREFIXES))})(layers\.\d+\..*)")
_HEADS = "lm_head", "language_model.lm_head", "head", "embed_out"
# What checkpoints, and earlier versions of Transformers, call parts of a path. The first expert stands for all.
_OTHER_NAMES = (
    (".experts.gate_up_proj", (".experts.0.gate_proj", ".experts.0.w1")),
    (".experts.up_proj", (".experts.0.up_proj",)),
    (".experts.down_proj", (".experts.0.down_proj", ".experts.0.w2")),
    (".mlp.", (".block_sparse_moe.", ".ffn.")),
    (".self_attn.", (".attn.",)),
)


def is_head(path: str) -> bool:
    return path in _HEADS


def spellings(path: str) -> list[str]:
    if is_head(path):
        return list(_HEADS)
    names = [prefix + block[1] for prefix in _PREFIXES] if (block := _BLOCK.fullmatch(path)) else [path]
    for part, others in _OTHER_NAMES:
        names += [name.replace(part, other) for name in names if part in name for other in others]
    return names


def containing(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Takes a path that has one of these as a run of its parts. So `gate` takes `mlp.gate`, and not `mlp.gate_proj`."""
    stripped = {pattern.strip(".") for pattern in patterns}
    wild = [re.escape(pattern).replace(r"\*", ".*") for pattern in stripped if "*" in pattern]
    search = re.compile(rf"(?:^|\.)(?:{'|'.join(wild) or '(?!)'})(?:\.|$)").search

    def matches(path: str) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not stripped.isdisjoint(runs) or bool(search(path))

    return matches


def globbed(patterns: Iterable[str]) -> Callable[[str], object]:
    """Takes a path that a shell's pattern matches, or that lies within a module that it matches."""
    return expressions(fnmatch.translate(pattern + tail) for pattern in patterns for tail in ("", ".*"))


def named(patterns: Iterable[str]) -> Callable[[str], object]:
    """Takes whole names, and regular expressions that follow `re:`."""
    names = set(patterns)
    match = expressions(name[3:] for name in names if name.startswith("re:"))
    return lambda path: path in names or match(path)


def expressions(patterns: Iterable[str]) -> Callable[[str], object]:
    """Takes a path whose start one of these matches."""
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)").match
    except re.error as error:
        raise InputError(f"A list of layers has a regular expression that is not valid: {error.msg}.") from None
