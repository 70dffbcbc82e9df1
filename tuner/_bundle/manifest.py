"""Entries to a bundle's files, and back. Released versions of the format stay readable."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from tuner._kernel import Kernel, Resources, Variant
from tuner._plan import Plan
from tuner._problem import Problem
from tuner._results import Pick
from tuner._table import Card, Entry, Vendor

FORMAT = "gemm-tuner-bundle"
VERSION = 3
MANIFEST = "manifest.json"
# Version 1 has no scales either.
_BEFORE_VERSION_3 = {"scaling": "none", "weights": "dense", "group_size": 0, "zero_points": False, "experts": 0}


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checksum(manifest: Mapping[str, Any]) -> str:
    """Of everything in the manifest but the checksum itself."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def pack(entries: Sequence[Entry], extra_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Every file of the bundle, by its path within. No name is made from text in the database."""
    files = dict(extra_files)
    records = []
    for entry in entries:
        stem = f"kernels/{entry.kernel.digest[:16]}"
        files[f"{stem}.cubin"] = entry.kernel.cubin
        files[f"{stem}.cu"] = entry.kernel.source.encode()
        files[f"{stem}.plan.json"] = json.dumps(entry.kernel.plan.to_json()).encode()
        records.append(_record(entry, stem))
    digests = {name: sha256(data) for name, data in sorted(files.items())}
    manifest = {"format": FORMAT, "version": VERSION, "entries": records, "files": digests}
    files[MANIFEST] = json.dumps(manifest | {"checksum": checksum(manifest)}, indent=1).encode()
    return files


def unpack(manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> list[Entry]:
    return [_entry(record, files) for record in manifest["entries"]]


def _record(entry: Entry, stem: str) -> dict[str, Any]:
    kernel, vendor = entry.kernel, entry.vendor
    return {
        "gpu": entry.card.name,
        "arch": entry.arch,
        "sm_count": entry.card.sm_count,
        **asdict(entry.problem),
        "backend": entry.backend,
        "forced": entry.forced,
        "l2": entry.l2,
        "kernel": {
            "family": kernel.variant.family,
            "config": kernel.variant.config,
            "time_us": entry.time_us,
            **asdict(kernel.resources),
            "template_hash": kernel.variant.template_hash,
            "nvrtc_version": kernel.nvrtc_version,
            "options": kernel.options,
            "cubin": f"{stem}.cubin",
            "source": f"{stem}.cu",
            "plan": f"{stem}.plan.json",
        },
        "cublaslt": vendor
        and {
            "time_us": vendor.time_us,
            "version": vendor.version,
            "heuristic_rank": vendor.pick.rank,
            "algorithm": vendor.pick.algorithm.hex(),
            "workspace_bytes": vendor.pick.workspace_bytes,
            "separate_pass": vendor.pick.separate_pass,
        },
    }


def _entry(record: Mapping[str, Any], files: Mapping[str, bytes]) -> Entry:
    record = {**_BEFORE_VERSION_3, **record}
    ours, theirs = record["kernel"], record["cublaslt"]
    kernel = Kernel(
        variant=Variant(ours["family"], tuple(ours["config"].items()), ours["template_hash"]),
        resources=Resources(ours["registers"], ours["shared_bytes"], ours["spill_bytes"]),
        nvrtc_version=ours["nvrtc_version"],
        source=files[ours["source"]].decode(),
        options=tuple(ours["options"]),
        cubin=files[ours["cubin"]],
        plan=Plan.from_json(json.loads(files[ours["plan"]])),
    )
    vendor = None
    if theirs:
        algorithm, separate_pass = bytes.fromhex(theirs["algorithm"]), theirs.get("separate_pass", False)
        pick = Pick(theirs["heuristic_rank"], algorithm, theirs["workspace_bytes"], separate_pass)
        vendor = Vendor(theirs["version"], pick, theirs["time_us"])
    return Entry(
        card=Card(record["gpu"], record["sm_count"]),
        arch=record["arch"],
        problem=Problem(**{field.name: record[field.name] for field in fields(Problem)}),
        backend=record["backend"],
        kernel=kernel,
        time_us=ours["time_us"],
        vendor=vendor,
        l2=record["l2"],
        forced=record["forced"],
    )
