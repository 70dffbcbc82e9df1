"""The plan's side of a persistent schedule, against a plain count of what the kernel will do with it."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tuner._core.plan import evaluate
from tuner._kernels.families.schedule import SPLITS, busiest, make_schedule, partial_slots


@given(st.sampled_from(SPLITS), st.integers(1, 400), st.integers(1, 70), st.integers(1, 132), st.integers(0, 12))
def test_every_slice_has_one_cluster_and_every_partial_sum_a_slot_of_its_own(split, tiles, slices, resident, idle):
    clusters, whole, shared, sharers = (evaluate(x, {}) for x in make_schedule(split, tiles, slices, resident))
    assert whole + shared == tiles
    assert sharers <= clusters <= resident
    assert bool(shared) == bool(sharers)
    runs = [range(shared * slices * i // sharers, shared * slices * (i + 1) // sharers) for i in range(sharers)]
    assert all(runs)

    pieces = {(cluster, at // slices) for cluster, run in enumerate(runs) for at in run}
    slots = {cluster + (tile if split == "stream" else 0) for cluster, tile in pieces}
    assert len(slots) == len(pieces)
    assert max(slots, default=0) < evaluate(partial_slots(split, tiles, resident + idle), {})

    loads = Counter(tile % clusters for tile in range(whole) for _ in range(slices))
    loads.update(cluster for cluster, run in enumerate(runs) for _ in run)
    assert loads.total() == tiles * slices
    assert max(loads.values()) == busiest(split, tiles, slices, resident).slices
