"""Entries to a bundle's files, and back. Released versions of the format stay readable."""

import functools
import hashlib
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from tuner._core.card import Card
from tuner._core.entry import Entry, Listing, Vendor
from tuner._core.fields import FIELDS
from tuner._core.kernel import Kernel, Resources, Variant
from tuner._core.plan import Plan
from tuner._core.problem import Problem
from tuner._core.results import Pick

FORMAT = "gemm-tuner-bundle"
VERSION = 4
MANIFEST = "manifest.json"
_ADDED_FIELDS = {name: field.in_old_bundles for name, field in FIELDS.items() if field.in_old_bundles is not None}
_PROBLEM_FIELDS = operator.itemgetter(*(field.name for field in fields(Problem)))
_ENTRY_FIELDS = operator.itemgetter("arch", "backend", "l2", "forced", "kernel", "cublaslt")


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checksum(manifest: Mapping[str, Any]) -> str:
    """Hashes everything in the manifest but the checksum itself."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def pack(entries: Sequence[Entry], extra_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Every file of the bundle, by its path within. No name is made from text in the database."""
    files = dict(extra_files)
    records = []
    for entry in entries:
        stem = f"kernels/{entry.kernel.digest[:16]}"
        if f"{stem}.cubin" not in files:
            files[f"{stem}.cubin"] = entry.kernel.cubin
            files[f"{stem}.cu"] = entry.kernel.source.encode()
            files[f"{stem}.plan.json"] = json.dumps(entry.kernel.plan.to_json()).encode()
        records.append(_record(entry, stem))
    digests = {name: sha256(data) for name, data in sorted(files.items())}
    manifest = {"format": FORMAT, "version": VERSION, "entries": records, "files": digests}
    files[MANIFEST] = json.dumps(manifest | {"checksum": checksum(manifest)}, indent=1).encode()
    return files


def unpack(manifest: Mapping[str, Any], read: Callable[[str], bytes]) -> list[Listing]:
    """A kernel's files are read when an entry that uses them is first opened."""

    @functools.cache
    def code(source: str, cubin: str, plan: str) -> tuple[str, bytes, Plan]:
        return read(source).decode(), read(cubin), Plan.from_json(json.loads(read(plan)))

    return [_listing(record, code) for record in manifest["entries"]]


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
        "interleaved": entry.interleaved,
        "interval": entry.span,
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


def _listing(record: Mapping[str, Any], code: Callable[..., tuple[str, bytes, Plan]]) -> Listing:
    record = {**_ADDED_FIELDS, **record}
    card, problem = Card(record["gpu"], record["sm_count"]), Problem(*_PROBLEM_FIELDS(record))
    arch, backend, l2, forced, ours, theirs = _ENTRY_FIELDS(record)
    span = (int(record["interval"][0]), int(record["interval"][1])) if record.get("interval") else None
    interleaved = record.get("interleaved", False)

    def open_entry() -> Entry:
        source, cubin, plan = code(ours["source"], ours["cubin"], ours["plan"])
        kernel = Kernel(
            variant=Variant(ours["family"], tuple(ours["config"].items()), ours["template_hash"]),
            resources=Resources(ours["registers"], ours["shared_bytes"], ours["spill_bytes"]),
            nvrtc_version=ours["nvrtc_version"],
            source=source,
            options=tuple(ours["options"]),
            cubin=cubin,
            plan=plan,
        )
        vendor = theirs and _vendor(theirs)
        return Entry(card, arch, problem, backend, kernel, ours["time_us"], vendor, l2, forced, span, interleaved)

    return Listing(card, problem, open_entry, span)


def _vendor(record: Mapping[str, Any]) -> Vendor:
    algorithm, separate_pass = bytes.fromhex(record["algorithm"]), record.get("separate_pass", False)
    pick = Pick(record["heuristic_rank"], algorithm, record["workspace_bytes"], separate_pass)
    return Vendor(record["version"], pick, record["time_us"])
