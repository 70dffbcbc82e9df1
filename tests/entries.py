"""Entries with real plans and made-up times."""

from dataclasses import replace

from tests.store.records import GPU, kernel
from tests.support import build_all
from tuner._core.card import Card
from tuner._core.entry import Entry, Listing, Vendor
from tuner._core.hardware import Target
from tuner._core.kernel import Variant
from tuner._core.problem import make_problem
from tuner._core.results import Pick
from tuner._deploy.exporting import export_bundle
from tuner._deploy.lookup import Index
from tuner._kernels.families import Skinny
from tuner._kernels.pruning import survey
from tuner._tuning.options import Options, Recipe

CARD = Card(GPU.name, GPU.sm_count)
SKINNY = Skinny(16, 64, 64, 4, "128B", 2, 1)
VENDOR = Vendor("13.1.1", Pick(1, bytes(range(64)), 4096), 12.0)


def entry(m=16, config=SKINNY, *, n=256, k=512, card=CARD, backend="kernel", **kind):
    problem = make_problem((m, n, k), **kind)
    made = replace(kernel(), variant=Variant(config.family, config.knobs, "hash"), plan=config.plan(problem, GPU))
    return Entry(card, GPU.arch, problem, backend, made, 10.0, VENDOR, "cold")


def any_entry(problem, gpu):
    """With a real kernel: the best estimated that compiles."""
    candidates = survey(Recipe(Options()).space, problem, Target(gpu)).candidates
    configs = (candidate.config for candidate in sorted(candidates, key=lambda candidate: candidate.estimate_us))
    built = next(found for config in configs for found in build_all([config], problem, gpu))
    return Entry(Card.of(gpu), gpu.arch, problem, "kernel", built, 1e4, None, "cold", forced=True)


def index_of(entries):
    return Index(map(Listing.of, entries))


def make_bundle(folder, entries):
    export_bundle(folder, entries)
    return folder
