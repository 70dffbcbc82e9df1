"""The names that templates had in earlier releases, which a user's `--templates` may still use."""

import re

_FOLDERS = {
    "ptx": ("cp_async", "direct", "mma", "tma", "wgmma", "wgmma_sync"),
    "schedule": ("experts", "pipeline", "raster", "repack", "schedule"),
    "weights": ("block_scales", "packed_tile", "wgmma_sparse"),
    "epilogue": ("cluster_sum", "epilogue", "output", "patch", "staged_store"),
}
# Today's name for each file that has moved.
MOVED_FILES = {
    **{f"common/{name}.cuh": f"common/{folder}/{name}.cuh" for folder, names in _FOLDERS.items() for name in names},
    "common/widen.cuh": "common/weights/dequantise.cuh",
    "common/widen_pass.cuh": "common/weights/dequantise_pass.cuh",
    "common/wgmma_widened.cuh": "common/weights/wgmma_quantised.cuh",
}
FORMER_FILES = {new: old for old, new in MOVED_FILES.items()}
# What one file defines and another uses, so that an old file and a new one must agree on it.
_RESPELLED = {
    "Widener": "Dequantiser",
    "await_letters": "await_partial_sums",
    "template <bool ONCE> DEVICE uint4 load": "template <bool ONCE, bool = false> DEVICE uint4 load",
    "load<ONCE>(from": "load<ONCE, {{ evict_first }}>(from",
    "load<true>(weight": "load<true, {{ evict_first }}>(weight",
}
_FORMER_SPELLING = re.compile(rf"\b({'|'.join(map(re.escape, _RESPELLED))})\b")


def with_current_identifiers(text: str) -> str:
    return _FORMER_SPELLING.sub(lambda found: _RESPELLED[found[0]], text)
