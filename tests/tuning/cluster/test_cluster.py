"""A real Dask cluster on loopback, with workers in processes of their own that really die."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest

from tests.kernels.own.copies import copy_of
from tests.support import edited_templates, is_running, small_space, sql, tune, wait_until
from tests.tuning.cluster.cards import TIMES, Cards
from tests.workloads.reading import read
from tuner._core.errors import InputError, TunerError
from tuner._gpu import device
from tuner._tuning.campaign.campaign import Job
from tuner._tuning.cluster import clients, coordinator, roster
from tuner._tuning.cluster.coordinator import tune_on_cluster
from tuner._tuning.journal import StoredJournal
from tuner._tuning.options import Options, Recipe

WORKLOAD = "m,n,k,count\n128,64,64,100\n256,64,64,10\n512,64,64,1\n"


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with clients.start([0, 1]) as client:
            yield client


@pytest.fixture
def client(cluster):
    wait_until(lambda: len(cluster.nthreads()) == 2 and not any(cluster.processing().values()))
    return cluster


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def job(tmp_path, database):
    def make(**options):
        space = small_space(tmp_path / "space.toml", raster=list(TIMES))
        return Job(read(tmp_path, WORKLOAD).demands, database, Recipe(Options(space=space, trials=9, **options)))

    return make


def outcomes(rows):
    return [(row.gpu.name, row.demand.problem.m, row.result and row.result.best.timing.time_us) for row in rows]


def test_the_problems_are_shared_out_and_each_races_on_one_card(client, job, tmp_path, database, warnings):
    cards = Cards(tmp_path)
    assert outcomes(tune_on_cluster(job(), client, warnings.append, cards)) == [("A", m, 16) for m in (128, 256, 512)]
    placed = {(m, card) for _, card, _, m, _ in cards.log()}
    assert (len(placed), {card for _, card in placed}, warnings) == (3, {0, 1}, [])
    assert sql(database, "SELECT count(*) FROM trials") == [(12,)]
    assert all(row.cached for row in tune_on_cluster(job(), client, warnings.append, cards))


def test_each_model_of_gpu_gets_results_of_its_own(client, job, tmp_path, database):
    tune_on_cluster(job(), client, print, Cards(tmp_path, models=("A", "B")))
    winners = "SELECT name, count(*) FROM winners JOIN gpus ON gpus.id = gpu_id GROUP BY name"
    assert sql(database, winners) == [("A", 3), ("B", 3)]


def test_two_workers_never_share_a_card(client, job, tmp_path):
    cards = Cards(tmp_path, slots=("0", "0"))
    tune_on_cluster(job(), client, print, cards)
    assert len({pid for _, _, pid, _, _ in cards.log()}) == 1


@pytest.mark.parametrize("mishap", ["die in the search", "die in a race"])
def test_a_killed_workers_problem_is_retried_with_no_trial_lost(client, job, tmp_path, database, warnings, mishap):
    cards = Cards(tmp_path, mishap)
    assert outcomes(tune_on_cluster(job(), client, warnings.append, cards)) == [("A", m, 16) for m in (128, 256, 512)]
    ((_, _, pid, _, _),) = cards.log("mishap")
    assert not is_running(pid)
    assert "died while tuning 128x64x64" in warnings[0]
    assert set(Counter((m, raster) for *_, m, raster in cards.log("screen")).values()) == {1}
    assert sql(database, "SELECT count(*) FROM trials") == [(12,)]


def test_a_problem_that_kills_every_worker_fails_alone(client, job, tmp_path):
    cards = Cards(tmp_path, "die in a race", times=9)
    rows = tune_on_cluster(job(), client, print, cards)
    assert ([row.status for row in rows], len(cards.log("mishap"))) == (["failed", "ok", "ok"], 3)


@pytest.mark.parametrize(("times", "status"), [(1, "ok"), (2, "failed")])
def test_a_worker_whose_gpu_fails_is_left_out(client, job, tmp_path, warnings, times, status):
    rows = tune_on_cluster(job(), client, warnings.append, Cards(tmp_path, "lose the GPU", times))
    assert rows[0].status == status
    assert ["fell off the bus" in warning for warning in warnings] == [True] * times


def test_an_interruption_frees_the_workers_and_keeps_the_trials(client, job, tmp_path, database, monkeypatch):
    def add_then_interrupt(*arguments):
        add_trials(*arguments)
        if arguments[0]._recorder._run.problem.m == 128:
            raise KeyboardInterrupt

    cards, add_trials = Cards(tmp_path, "dawdle"), StoredJournal.add_trials
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredJournal, "add_trials", add_then_interrupt)
        tune_on_cluster(job(), client, print, cards)
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()))
    assert 128 not in {m for *_, m, _ in cards.log("turn")}
    assert [row.status for row in tune_on_cluster(job(), client, print, Cards(tmp_path))] == ["ok"] * 3
    assert sql(database, "SELECT count(*) FROM trials") == [(12,)]


def test_templates_travel_with_the_work(client, job, tmp_path):
    edited = job(templates=edited_templates(tmp_path / "own", "Accumulators acc = {};", "Accumulators acc = nonesuch;"))
    shutil.rmtree(tmp_path / "own")
    with pytest.raises(InputError, match=r"does not compile.*nonesuch"):
        tune_on_cluster(edited, client, print, Cards(tmp_path))


def test_a_users_kernel_travels_with_the_work(client, tmp_path, database):
    knobs = ("[16, 32, 64]", "16"), ("[16, 32, 64]", "16"), ("[1, 2, 4, 8]", "4\nraster = [1, 2]")
    path = copy_of(tmp_path / "mine", *knobs, ("float sums[", "static_assert(raster);\n  float sums["))
    job = Job(read(tmp_path, WORKLOAD).demands[:1], database, Recipe(Options(kernel=path)))
    shutil.rmtree(path.parent)
    (row,) = tune_on_cluster(job, client, print, Cards(tmp_path))
    assert (row.result.best.variant.family, row.result.best.timing.time_us) == ("mine", 18)


def test_workers_with_other_code_are_refused(client, job, tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "code_digest", lambda: "other")
    with pytest.raises(TunerError, match=r"No worker can tune.*same version"):
        tune_on_cluster(job(), client, print, Cards(tmp_path))


def test_the_wait_for_a_worker_ends(job, tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "_PATIENCE_S", 0.3)
    with clients.start([]) as empty, pytest.raises(TunerError, match="wait for a worker with a GPU ran out"):
        tune_on_cluster(job(), empty, print, Cards(tmp_path))


def test_a_local_cluster_listens_on_loopback_alone(client):
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections() if socket.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


def test_the_command_joins_a_scheduler_and_names_what_its_workers_lack(client, tmp_path, database):
    try:
        device.device_count()
    except TunerError:
        (tmp_path / "shapes").write_text(WORKLOAD)
        done = tune("workload", tmp_path / "shapes", "--scheduler", client.scheduler.address, "--db", database)
        assert (done.returncode, done.stdout) == (1, "")
        assert "No worker can tune" in done.stderr.splitlines()[-1]
        assert "NVIDIA driver" in done.stderr.splitlines()[-1]
    else:
        pytest.skip("the workers have a GPU")


def test_a_worker_that_cannot_start_is_a_clear_error(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(clients._WORKER, "preload", ["raise OSError('no room')"])
    with pytest.raises(TunerError, match="could not start its workers"), clients.start([0]):
        pass


def test_ranges_are_shared_out_and_one_survives_its_worker(client, job, tmp_path, database, warnings):
    demands = [replace(demand, first_m=100) for demand in job().demands[:2]]
    ranges, cards = replace(job(), demands=demands), Cards(tmp_path, "die in a race")
    rows = tune_on_cluster(ranges, client, warnings.append, cards)
    assert [[result.interval for result in row.tuned.intervals] for row in rows] == [
        [(100, 128, "kernel")],
        [(100, 256, "kernel")],
    ]
    assert any("died" in warning for warning in warnings)
    assert sql(database, "SELECT count(*) FROM runs WHERE first_m") == [(2,)]
    assert all(row.cached for row in tune_on_cluster(ranges, client, warnings.append, cards))
