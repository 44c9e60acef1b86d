"""A simulator fit gives the posterior of the solver as it is, or says that it may not."""

import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from benchmarks.problems import dead_region
from benchmarks.problems.beacons import Beacons
from benchmarks.scores import draw_errors
from pyro_laplace_vi import (
    AutoFullCovariance,
    CheckpointError,
    ConvergenceWarning,
    MultifidelityELBO,
    NaturalNewton,
    PoorFitWarning,
    ScoreELBO,
    Simulator,
    load,
)
from tests.defaults.linear import assert_exact, model, solver
from tests.models import fit, poor_fit, train
from tests.simulators.test_simulator import dask_executor

with_failures = pytest.mark.filterwarnings("ignore:The fit converged. Of:RuntimeWarning")


def mass_of(problem, result):
    return problem.mass_near(result.guide.median()["place"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [5, 6, 7, 9, 10, 29])
def test_the_mirror_image_is_left_for_the_true_mode(layout, dtype):
    torch.set_default_dtype(dtype)
    problem = Beacons.random(layout)
    result = fit(problem.model, Simulator(problem.solver), seed=layout)
    assert mass_of(problem, result) > 0.95 and result.num_runs <= 150


@pytest.mark.parametrize("layout", [2, 6, 9, 18, 19])
def test_a_numpy_model_without_a_simulator_finds_the_true_mode_or_warns(layout):
    problem = Beacons.random(layout)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fit(problem.model, lambda x: torch.tensor(problem.solver(x.numpy())), seed=layout)
    assert (mass_of(problem, result) < 0.05) == bool(caught)


def test_a_mirror_image_that_holds_mass_gets_its_share_or_is_reported(tmp_path):
    problem = Beacons.random(8)
    with pytest.warns(PoorFitWarning, match="another, at other values of 'place'") as caught:
        result = fit(problem.model, Simulator(problem.solver), correct=False)
    mass = mass_of(problem, result)
    assert 0.5 < mass < 0.95
    ratio = float(str(caught[0].message).split("about ")[1].split()[0])
    assert ratio == pytest.approx(1 / mass - 1, rel=0.1)
    result.save(tmp_path / "fit")
    assert not load(tmp_path / "fit", problem.model, Simulator(problem.solver)).diagnose().adequate
    places = fit(problem.model, Simulator(problem.solver)).sample(2000)["place"]
    is_near = (places - result.guide.median()["place"]).norm(dim=1) < 0.5
    assert is_near.double().mean().item() == pytest.approx(mass, abs=0.04)


def test_a_start_in_the_false_mode_keeps_the_guide_there_and_not_the_answer():
    problem = Beacons.random(6)
    guide = AutoFullCovariance(problem.model, init_loc=[0.0, -0.3])
    result = fit(problem.model, Simulator(problem.solver), guide=guide)
    assert mass_of(problem, result) < 0.01
    assert problem.mass_near(result.sample()["place"].median(0).values) > 0.95


@pytest.mark.parametrize("options", [dict, lambda: {"loss": ScoreELBO()}])
def test_data_that_no_mode_explains_are_reported(options):
    with pytest.warns(PoorFitWarning, match="far from what the model predicts"):
        fit(model, Simulator(lambda theta: solver(theta) + np.array([1, 1, -1, 0])), **options())


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("budget", [12, 30, 50, 70])
def test_a_search_that_ran_out_of_runs_goes_on_when_resumed(tmp_path, budget, seed):
    problem = Beacons.random(6)
    with pytest.warns(ConvergenceWarning, match="max_runs"):
        fit(problem.model, Simulator(problem.solver), checkpoint=tmp_path, max_runs=budget)
    resumed = fit(problem.model, Simulator(problem.solver), checkpoint=tmp_path, seed=seed)
    assert mass_of(problem, resumed) > 0.95


TIMES = np.linspace(0, 6, 25)


def wave(theta):
    return np.sin((3 + theta[0]) * TIMES + theta[1])


def waves(solve):
    theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    y = torch.as_tensor(wave([1.4, 0.5]))
    pyro.sample("y", dist.Normal(solve(theta), 0.05).to_event(1), obs=y)


@pytest.mark.parametrize("budget", [30, 60, 90])
def test_a_search_in_waves_is_not_changed_by_a_small_budget(tmp_path, budget):
    unbroken, solve = fit(waves, Simulator(wave)), Simulator(wave, version="1")
    assert unbroken.guide.median()["theta"].tolist() == pytest.approx([1.4, 0.5], abs=0.01)
    with pytest.warns(ConvergenceWarning, match="max_runs"):
        fit(waves, Simulator(wave, version="1"), checkpoint=tmp_path, max_runs=budget)
    resumed = fit(waves, solve, checkpoint=tmp_path)
    assert torch.equal(resumed.guide.median()["theta"], unbroken.guide.median()["theta"])
    assert budget + solve.num_runs == unbroken.num_runs


@with_failures
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", [0, 9, 52])
def test_a_region_where_the_solver_fails_holds_no_answer(seed, dtype):
    torch.set_default_dtype(dtype)
    result = fit(dead_region.model, Simulator(dead_region.solver), seed=seed)
    assert max(draw_errors(result.sample(4000), {"x": dead_region.moments()})) < 0.2


@with_failures
@pytest.mark.parametrize("edge", [0.0, 0.5])
def test_a_likelihood_that_peaks_inside_the_failing_region_is_fitted_at_its_edge(edge):
    with pytest.warns(PoorFitWarning):
        result = fit(model, Simulator(lambda theta: solver(theta) if theta[0] < edge else None))
    # Below the edge, the posterior falls away exponentially at this rate.
    rate = 300 * (1 - edge) - edge
    draws = result.sample(2000)["theta"][:, 0]
    assert draws.mean().item() == pytest.approx(edge - 1 / rate, abs=0.5 / rate)
    assert (draws > edge).double().mean() < 0.3


@pytest.mark.parametrize("budget", [9, 17, 25])
def test_a_fit_that_is_cut_short_stays_where_it_has_made_runs(budget):
    with pytest.warns(ConvergenceWarning, match="max_runs"):
        result = fit(dead_region.model, Simulator(dead_region.solver), max_runs=budget)
    assert result.guide.median()["x"].norm() < 8


def test_a_rom_does_not_stand_in_where_every_run_fails():
    solve = Simulator(dead_region.solver)
    guide, loss = AutoFullCovariance(dead_region.model, init_loc=[3.0, 0.0]), MultifidelityELBO()
    train(dead_region.model, guide, NaturalNewton(), loss, 2, solve)
    with torch.no_grad():
        guide.loc.copy_(torch.tensor([-27.0, 17.0]))
    assert not np.isfinite(loss.loss(dead_region.model, guide, solve))


class Solver:
    factor = 1.0

    def __call__(self, theta):
        return solver(self.factor * theta)


SETTINGS = {"factor": 1.0}


def reads_a_dict(theta):
    return (lambda: solver(SETTINGS["factor"] * theta))()


@pytest.fixture(params=["attribute", "dict"])
def changing(request, monkeypatch):
    """A solver, and what doubles its inputs without any change to its code."""
    if request.param == "dict":
        return reads_a_dict, lambda: monkeypatch.setitem(SETTINGS, "factor", 2.0)
    return (fn := Solver()), lambda: setattr(fn, "factor", 2.0)


@pytest.mark.parametrize("versions", [(None, None), ("1", "2"), ("1", None), (None, "2")])
def test_a_simulator_does_not_serve_the_runs_of_its_old_solver(changing, versions):
    fn, change = changing
    solve = Simulator(fn, version=versions[0])
    assert_exact(fit(model, solve))
    change()
    solve.version = versions[1]
    solve(torch.ones(2))  # The latest run is then of the new solver, and vouches for no other.
    assert_exact(fit(model, solve), factor=2)


def test_a_change_shows_under_a_large_offset(changing):
    fn, change = changing
    solve = Simulator(lambda theta: 1e7 + fn(theta))
    fit(model, lambda theta: solve(theta) - 1e7)
    change()
    assert_exact(fit(model, lambda theta: solve(theta) - 1e7), factor=2)


@with_failures
@poor_fit
def test_a_solver_that_has_come_to_refuse_its_old_inputs_has_changed():
    limit = [np.inf]
    solve = Simulator(lambda theta: solver(theta) if theta[0] < limit[0] else None)
    fit(model, solve)
    limit[0] = 0.8
    assert fit(model, solve).guide.median()["theta"][0] < 0.8


def test_an_unversioned_checkpoint_adopts_a_version_if_the_solver_is_the_same(tmp_path):
    fit(model, Simulator(solver), checkpoint=tmp_path)
    with pytest.raises(CheckpointError, match="has changed"):
        fit(model, Simulator(lambda theta: solver(2 * theta), version="1"), checkpoint=tmp_path)
    for repeated in (1, 0):
        assert_exact(fit(model, solve := Simulator(solver, version="1"), checkpoint=tmp_path))
        assert solve.num_runs == repeated


def test_a_loop_does_not_get_the_runs_of_an_old_solver(changing):
    fn, change = changing
    solve, means = Simulator(fn), []
    for _ in range(2):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        guide = AutoFullCovariance(model)
        means.append(train(model, guide, NaturalNewton(), ScoreELBO(), 1, solve))
        change()
    assert means[0] != means[1]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_checkpoint_of_an_old_solver_is_refused_unless_vouched_for(changing, tmp_path, seed):
    fn, change = changing
    fit(model, Simulator(fn), checkpoint=tmp_path)
    change()
    with pytest.raises(CheckpointError, match=r"has changed.*version='unversioned'"):
        fit(model, solve := Simulator(fn), checkpoint=tmp_path, seed=seed)
    assert solve.num_runs == 2  # The second shows that the first did not differ by chance.
    assert_exact(fit(model, Simulator(fn, version="unversioned"), checkpoint=tmp_path))


def test_runs_of_a_changed_solver_do_not_join_a_finished_checkpoint(changing, tmp_path):
    fn, change = changing
    result = fit(model, Simulator(fn), checkpoint=tmp_path)
    stored = sorted(os.listdir(tmp_path / "runs"))
    change()
    result.diagnose(num_runs=16)
    assert sorted(os.listdir(tmp_path / "runs")) == stored


def test_another_version_is_refused_by_a_checkpoint_and_by_load(tmp_path):
    fit(model, Simulator(solver, version="1"), checkpoint=tmp_path / "c").save(tmp_path / "fit")
    with pytest.raises(CheckpointError, match="has changed"):
        fit(model, Simulator(solver, version="2"), checkpoint=tmp_path / "c")
    with pytest.raises(CheckpointError, match="version '1' of simulator 'solver', not '2'"):
        load(tmp_path / "fit", model, Simulator(solver, version="2"))
    assert_exact(load(tmp_path / "fit", model, Simulator(solver, version="1")))


OUTPUTS = np.empty(4)


def into_one_array(theta):
    OUTPUTS[:] = solver(theta)
    time.sleep(0.002)
    return OUTPUTS[:]


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("pool", [lambda: ThreadPoolExecutor(4), dask_executor])
def test_a_solver_may_reuse_its_output_array(pool, timeout):
    with pool() as executor:
        assert_exact(fit(model, Simulator(into_one_array, executor=executor, timeout=timeout)))


@pytest.mark.parametrize("buffer", [np.zeros(4), [0.0] * 4, pd.Series(np.zeros(4))])
def test_a_buffer_of_any_type_may_follow_fresh_results(buffer):
    calls = iter(range(10**6))

    def fn(theta):
        if next(calls) < 3:
            return solver(theta)
        buffer[:] = solver(theta).tolist()
        time.sleep(0.002)
        return buffer

    with ThreadPoolExecutor(4) as executor:
        assert_exact(fit(model, Simulator(fn, executor=executor), max_runs=50))


def test_a_solver_that_keeps_its_results_still_runs_in_parallel():
    kept, active, most = [], set(), []

    def logging(theta):
        active.add(threading.get_ident())
        time.sleep(0.01)
        most.append(len(active))
        active.discard(threading.get_ident())
        kept.append(outputs := solver(theta))
        return outputs

    with ThreadPoolExecutor(4) as executor:
        assert_exact(fit(model, Simulator(logging, executor=executor)))
    assert max(most) == 4


WITH_INITIALIZER = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import numpy as np

FACTOR, SETTINGS, SHIFT = None, {}, 5.0

class Config:
    sign = -1

def start_worker(factor):
    global FACTOR
    FACTOR, Config.sign = factor, 1
    read_settings()

def read_settings():
    SETTINGS["matrix"] = np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]])

class Starter:
    def __call__(self, factor):
        self.start(factor)

    def start(self, factor):
        start_worker(factor)

def solver(theta):
    return Config.sign * SETTINGS["matrix"] @ theta * FACTOR + SHIFT

if __name__ == "__main__":
    from pyro_laplace_vi import Simulator
    from tests.defaults.linear import assert_exact, fit, model

    for method in ("fork", "spawn"):
        for initializer in (start_worker, Starter(), Starter().start):
            context, SHIFT = multiprocessing.get_context(method), 5.0
            with ProcessPoolExecutor(2, context, initializer, (2.0,)) as pool:
                pool.submit(int).result()
                SHIFT = 0.0  # The workers do not see this, and must be sent it.
                for fn in (solver, lambda theta: solver(theta)):
                    assert_exact(fit(model, Simulator(fn, executor=pool)), factor=2)
"""


def test_a_pools_initializer_reaches_a_solver_of_the_main_script(tmp_path):
    (tmp_path / "script.py").write_text(WITH_INITIALIZER)
    environment = os.environ | {"PYTHONPATH": os.getcwd()}
    assert subprocess.run([sys.executable, tmp_path / "script.py"], env=environment).returncode == 0


@pytest.mark.parametrize("threads", [0, 1])
def test_a_run_that_times_out_does_not_go_on_beside_the_next(threads):
    state, calls = {}, iter(range(10**6))

    def stateful(theta):
        is_slow = next(calls) % 12 == 5
        for _ in range(500 if is_slow else 1):
            state["theta"] = theta
            time.sleep(0.004)
        return solver(state["theta"])

    with ThreadPoolExecutor(1) as pool:
        result = fit(model, Simulator(stateful, timeout=0.2, executor=pool if threads else None))
    assert result.num_crashes > 0
    assert_exact(result)


def test_a_time_out_kills_the_programs_that_the_run_started(tmp_path):
    calls = iter(range(10**6))

    def external(theta):
        if next(calls) == 3:
            subprocess.Popen("(sleep 0.4; touch late); true", shell=True, cwd=tmp_path).wait()
        return solver(theta)

    assert fit(model, Simulator(external, timeout=0.2)).num_crashes == 1
    time.sleep(0.5)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("threads", [0, 2])
def test_a_solver_or_a_rom_may_seed_torch(threads):
    def seeding(theta):
        torch.manual_seed(1)
        return solver(theta)

    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        found = fit(model, Simulator(seeding, rom=seeding, executor=pool if threads else None))
    expected = fit(model, Simulator(solver, rom=solver))
    assert torch.equal(state, torch.get_rng_state())
    assert [step.elbo for step in found.history] == [step.elbo for step in expected.history]


def test_a_second_fit_cannot_enter_a_folder_that_is_in_use(tmp_path):
    def intrude(step):
        with pytest.raises(CheckpointError, match="in use"):
            fit(model, Simulator(solver), checkpoint=tmp_path, seed=1)

    assert_exact(fit(model, Simulator(solver), checkpoint=tmp_path, callback=intrude))
    assert_exact(fit(model, Simulator(solver), checkpoint=tmp_path))
