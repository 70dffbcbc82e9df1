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
from tuner._core.summation import Arithmetic, Summation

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
    records = [_record(entry, files) for entry in entries]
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


def _add_code(kernel: Kernel, files: dict[str, bytes]) -> dict[str, Any]:
    """Returns what a record says of it."""
    stem = f"kernels/{kernel.digest[:16]}"
    if f"{stem}.cubin" not in files:
        files[f"{stem}.cubin"] = kernel.cubin
        files[f"{stem}.cu"] = kernel.source.encode()
        files[f"{stem}.plan.json"] = json.dumps(kernel.plan.to_json()).encode()
    return {
        "template_hash": kernel.variant.template_hash,
        "nvrtc_version": kernel.nvrtc_version,
        "options": kernel.options,
        "cubin": f"{stem}.cubin",
        "source": f"{stem}.cu",
        "plan": f"{stem}.plan.json",
    }


def _record(entry: Entry, files: dict[str, bytes]) -> dict[str, Any]:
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
        "invariant": entry.is_invariant,
        "arithmetic": entry.arithmetic and asdict(entry.arithmetic),
        "kernel": {
            "family": kernel.variant.family,
            "config": kernel.variant.config,
            "time_us": entry.time_us,
            **asdict(kernel.resources),
            **_add_code(kernel, files),
            "summation": kernel.summation and asdict(kernel.summation),
        },
        "checked": entry.checked and _add_code(entry.checked, files),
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
    interleaved, is_invariant = record.get("interleaved", False), bool(record.get("invariant"))

    def kernel(own: Mapping[str, Any]) -> Kernel:
        source, cubin, plan = code(own["source"], own["cubin"], own["plan"])
        return Kernel(
            variant=Variant(ours["family"], tuple(ours["config"].items()), own["template_hash"]),
            resources=Resources(ours["registers"], ours["shared_bytes"], ours["spill_bytes"]),
            nvrtc_version=own["nvrtc_version"],
            source=source,
            options=tuple(own["options"]),
            cubin=cubin,
            plan=plan,
            summation=Summation(**ours["summation"]) if ours.get("summation") else None,
        )

    def open_entry() -> Entry:
        return Entry(
            *(card, arch, problem, backend, kernel(ours), ours["time_us"], theirs and _vendor(theirs)),
            *(l2, forced, span, interleaved),
            arithmetic=Arithmetic(**record["arithmetic"]) if record.get("arithmetic") else None,
            is_invariant=is_invariant,
            checked=kernel(record["checked"]) if record.get("checked") else None,
        )

    return Listing(card, problem, open_entry, span, is_invariant)


def _vendor(record: Mapping[str, Any]) -> Vendor:
    algorithm, separate_pass = bytes.fromhex(record["algorithm"]), record.get("separate_pass", False)
    pick = Pick(record["heuristic_rank"], algorithm, record["workspace_bytes"], separate_pass)
    return Vendor(record["version"], pick, record["time_us"])
