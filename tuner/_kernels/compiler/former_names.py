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
# Identifiers that one file defines and another uses, so that an old file and a new one must agree on them.
_RENAMED = {"Widener": "Dequantiser", "await_letters": "await_partial_sums"}


def with_current_identifiers(text: str) -> str:
    return re.sub(rf"\b({'|'.join(_RENAMED)})\b", lambda found: _RENAMED[found[0]], text)
