"""Made-up entries with real plans."""

from dataclasses import replace

from tests.store.records import GPU, kernel
from tuner._bundle.folder import write_bundle
from tuner._bundle.manifest import pack
from tuner._export.header import HEADER, c_header
from tuner._families import Skinny
from tuner._kernel import Variant
from tuner._problem import make_problem
from tuner._results import Pick
from tuner._table import Card, Entry, Vendor

CARD = Card(GPU.name, GPU.sm_count)
SKINNY = Skinny(16, 64, 64, 4, "128B", 2, 1)
VENDOR = Vendor("13.1.1", Pick(1, bytes(range(64)), 4096), 12.0)


def entry(m=16, config=SKINNY, *, n=256, k=512, card=CARD, backend="kernel", **kind):
    problem = make_problem((m, n, k), **kind)
    made = replace(kernel(), variant=Variant(config.family, config.knobs, "hash"), plan=config.plan(problem, GPU))
    return Entry(card, GPU.arch, problem, backend, made, 10.0, VENDOR, "cold")


def make_bundle(folder, entries):
    write_bundle(folder, pack(entries, {HEADER: c_header(entries).encode()}))
    return folder
