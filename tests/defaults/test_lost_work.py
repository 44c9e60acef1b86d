"""Whatever goes wrong, no finished run is paid for again, and a fit can go on."""

import errno
import faulthandler
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from collections import Counter, namedtuple
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_laplace_vi import (
    AutoFullCovariance,
    CheckpointError,
    ConvergenceWarning,
    Simulator,
    SimulatorError,
    Status,
    load,
)
from tests.defaults.linear import MATRIX, Y, assert_exact, model, solver
from tests.defaults.test_false_answers import with_failures
from tests.models import fit
from tests.simulators.test_simulator import dask_executor


class Logged:
    """The linear solver, which counts its finished runs at each input."""

    def __init__(self, before=lambda call: None):
        self.before, self.calls, self.finished = before, iter(range(10**6)), Counter()

    def __call__(self, theta):
        self.before(next(self.calls))
        self.finished[theta.tobytes()] += 1
        return solver(theta)

    @property
    def repeats(self):
        return self.finished.total() - len(self.finished)


def assert_resumes_free(folder):
    solve = Simulator(solver, version="1")
    assert_exact(fit(model, solve, checkpoint=folder, seed=None))
    assert solve.num_runs == 0


def test_a_solver_may_change_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch").mkdir()
    wandering = Logged(lambda _: os.chdir(tmp_path / "scratch"))
    fit(model, Simulator(wandering, version="1"), checkpoint="runs")
    assert Path.cwd() == tmp_path and not os.listdir(tmp_path / "scratch")
    assert_resumes_free("runs")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit(model, Simulator(solver), checkpoint="~/runs").save("~/fit.npz")
    assert sorted(os.listdir(tmp_path)) == ["fit.npz", "runs"]
    assert_exact(load("~/fit.npz", model, Simulator(solver)))


def test_ctrl_c_keeps_finished_runs_and_those_under_way(tmp_path, request):
    # A process that is started in the background ignores this signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    main = threading.main_thread().ident

    def interrupt(call):
        time.sleep(0.05 if call != 12 else 0.02)
        if call == 12:
            signal.pthread_kill(main, signal.SIGINT)
            time.sleep(0.05)

    fn = Logged(interrupt)
    with ThreadPoolExecutor(3) as pool, pytest.warns(ConvergenceWarning, match="interrupted"):
        result = fit(model, Simulator(fn, executor=pool, version="1"), checkpoint=tmp_path)
    assert result.status is Status.INTERRUPTED
    assert_exact(fit(model, Simulator(fn, version="1"), checkpoint=tmp_path))
    assert fn.repeats == 0


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_full_disk_loses_no_run(tmp_path, monkeypatch, vectorized):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(call):
        if call == 10:
            monkeypatch.setattr(os, "fsync", full)

    one = Logged(fill_disk)
    fn = (lambda rows: np.stack([one(row) for row in rows])) if vectorized else one
    with ThreadPoolExecutor(4) as pool:
        solve = Simulator(fn, executor=pool, vectorized=vectorized, version="1")
        with pytest.raises(OSError, match="still holds every finished run"):
            fit(model, solve, checkpoint=tmp_path)
        monkeypatch.undo()
        assert_exact(fit(model, solve, checkpoint=tmp_path))
    assert one.repeats == 0 and not list(tmp_path.rglob("*.partial"))
    assert_resumes_free(tmp_path)


@pytest.mark.parametrize("bad", ["diverged", [1, [2, 3]], np.full(4, 1j), np.zeros(3), {"u": 1}])
def test_one_bad_output_is_one_failed_attempt(bad):
    fn, calls = Logged(), iter(range(10**6))
    with ThreadPoolExecutor(4) as pool:
        solve = Simulator(lambda theta: bad if next(calls) == 11 else fn(theta), executor=pool)
        result = fit(model, solve)
    assert_exact(result)
    assert (result.num_crashes, fn.repeats) == (1, 0)


def test_complex_outputs_are_refused_at_the_first_input():
    with pytest.raises(TypeError, match="complex numbers"):
        fit(model, solve := Simulator(lambda theta: 1j * solver(theta)))
    assert solve.num_runs == 2


def test_runs_that_are_bought_after_the_fit_are_stored(tmp_path):
    fn = Logged()
    for _ in range(2):
        result = fit(model, Simulator(fn, version="1"), checkpoint=tmp_path)
        result.diagnose(num_runs=32)
        result.sample(8, sites=["u"])
        result.to_arviz(4, log_likelihood=True)
        assert (len(fn.finished), fn.repeats) == (result.num_runs + 44, 0)


@with_failures
@pytest.mark.parametrize("same_process", [False, True])
@pytest.mark.parametrize("fault", ["slow", "outage", "nan"])
def test_a_failure_is_forgotten_once_its_cause_is_gone(tmp_path, fault, same_process):
    faults = [fault]

    def fn(theta):
        if faults and theta[0] > 1:
            if fault == "outage":
                raise ConnectionError("The licence server is down.")
            time.sleep(1 if fault == "slow" else 0)
            return np.full(4, np.nan)
        return solver(theta)

    solve, options = Simulator(fn, timeout=0.02, retries=0), {"checkpoint": tmp_path}
    with pytest.warns(ConvergenceWarning):
        assert fit(model, solve, max_runs=25, **({} if same_process else options)).num_failures
    faults.clear()
    again = fit(model, solve) if same_process else fit(model, Simulator(fn), **options)
    assert again.num_failures == 0
    assert_exact(again)


def test_a_short_outage_is_outlasted_and_blames_no_input():
    def outage(call):
        if 9 <= call < 9 + 27:
            raise ConnectionError

    result = fit(model, Simulator(Logged(outage)))
    assert_exact(result)
    assert result.num_failures == 0


def crashing(theta):
    if theta[0] < -0.8:
        os.kill(os.getpid(), signal.SIGSEGV)
    return solver(theta)


def fit_that_crashes(folder, reports_faults):
    if reports_faults:  # As in a notebook. It then takes two deaths to tell a crash from a kill.
        faulthandler.enable(open(os.devnull, "w"))  # noqa: SIM115
    result = fit(model, Simulator(crashing), checkpoint=folder)
    assert result.num_failures > 0
    assert_exact(result)


@pytest.mark.parametrize(("reports_faults", "deaths"), [(False, 1), (True, 2)])
def test_an_input_that_crashes_the_process_becomes_a_failed_run(tmp_path, reports_faults, deaths):
    context, endings = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__])
    for _ in range(deaths + 2):
        process = context.Process(target=fit_that_crashes, args=(tmp_path, reports_faults))
        process.start()
        process.join()
        endings.append(process.exitcode)
    assert endings == [-signal.SIGSEGV] * deaths + [0, 0]


@with_failures
@pytest.mark.parametrize("same_process", [False, True])
def test_an_input_that_breaks_a_pool_becomes_a_failed_run(tmp_path, same_process):
    context, options = multiprocessing.get_context("fork"), {"checkpoint": tmp_path}
    solve, options = Simulator(crashing), {} if same_process else options
    with ProcessPoolExecutor(2, context, faulthandler.disable) as solve.executor:
        with pytest.raises(SimulatorError, match="worker process died"):
            fit(model, solve, **options)
        with pytest.raises(SimulatorError, match=r"takes no runs.*new executor"):
            fit(model, solve, **options)
    solve = solve if same_process else Simulator(crashing)
    with ProcessPoolExecutor(2, context, faulthandler.disable) as solve.executor:
        assert_exact(fit(model, solve, **options))
    assert "ended its process" in str(solve.last_error)


def damage(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.mark.filterwarnings("ignore:.*is damaged:RuntimeWarning")
@pytest.mark.parametrize(
    ("harm", "cost"),
    [
        (lambda folder: damage(next(folder.glob("runs/*"))), 1),
        (lambda folder: damage(folder / "state.npz"), 0),
        (lambda folder: damage(folder / "manifest.npz"), 0),
        (lambda folder: (folder / "manifest.npz").unlink(), 0),
        (lambda folder: (folder / "runs" / "._0-a.npz").write_text("A Mac was here."), 0),
    ],
)
def test_a_checkpoint_survives_the_loss_of_any_one_file(tmp_path, harm, cost):
    fit(model, Simulator(solver, version="1"), checkpoint=tmp_path, seed=None)
    harm(tmp_path)
    solve = Simulator(solver, version="1")
    assert_exact(fit(model, solve, checkpoint=tmp_path, seed=None))
    assert solve.num_runs == cost
    assert_resumes_free(tmp_path)


@pytest.mark.parametrize(("seed", "most_paid"), [(0, 1), (1, 26)])
def test_runs_serve_even_if_nothing_else_is_left(tmp_path, seed, most_paid):
    first = fit(model, Simulator(solver), checkpoint=tmp_path)
    for file in tmp_path.glob("*.npz"):
        file.unlink()
    with pytest.raises(CheckpointError, match="has changed"):
        fit(model, Simulator(lambda theta: solver(2 * theta), version="2"), checkpoint=tmp_path)
    result = fit(model, solve := Simulator(solver), checkpoint=tmp_path, seed=seed)
    assert_exact(result)
    assert result.num_runs - first.num_runs == solve.num_runs <= most_paid


@pytest.mark.parametrize("harm", ["another seed", "a lost run", "nothing but runs"])
def test_a_fit_that_had_to_restart_is_then_read_back_for_free(tmp_path, harm):
    fit(model, Simulator(solver, version="1"), checkpoint=tmp_path)
    runs = sorted(tmp_path.glob("runs/*"), key=os.path.getmtime)
    for file in {"a lost run": runs[5:6], "nothing but runs": tmp_path.glob("*.npz")}.get(harm, []):
        file.unlink()
    solve, seed = Simulator(solver, version="1"), int(harm != "a lost run")
    assert_exact(fit(model, solve, checkpoint=tmp_path, seed=seed))
    assert solve.num_runs > 1
    for _ in range(2):
        assert_resumes_free(tmp_path)


def test_a_budget_that_cut_the_last_batch_short_may_be_raised(tmp_path):
    needed = fit(model, Simulator(solver)).num_runs
    assert_exact(
        fit(model, Simulator(solver, version="1"), checkpoint=tmp_path, max_runs=needed - 3)
    )
    assert_exact(fit(model, solve := Simulator(solver, version="1"), checkpoint=tmp_path))
    assert solve.num_runs == 3


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_what_a_file_manager_leaves_does_not_make_a_folder_foreign(tmp_path, name):
    (tmp_path / name).write_bytes(b"\0")
    assert_exact(fit(model, Simulator(solver), checkpoint=tmp_path))


@with_failures
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("guide", [lambda: None, lambda: AutoFullCovariance(model, init_scale=0.2)])
@pytest.mark.parametrize("lasts", [False, True])
def test_a_first_output_that_is_cut_short_is_a_failed_run(tmp_path, length, guide, lasts):
    cut = []

    def fn(theta):
        is_cut = not cut or (lasts and cut == [theta.tobytes()])
        cut[:] = cut or [theta.tobytes()]
        return solver(theta)[: length if is_cut else None]

    for _ in range(2):
        assert_exact(fit(model, Simulator(fn), checkpoint=tmp_path, guide=guide()))


def test_first_outputs_that_are_all_cut_short_do_not_spoil_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="returned the shapes"):
        fit(model, Simulator(lambda theta: solver(theta)[:3]), checkpoint=tmp_path)
    assert_exact(fit(model, Simulator(solver), checkpoint=tmp_path))


def test_no_first_run_is_reused_once_the_solver_is_mended(tmp_path):
    outputs = []

    def unfinished_model(solve):
        outputs[:] = solve(torch.ones(2)).tolist()
        raise KeyboardInterrupt

    for fn in (lambda theta: 2 * solver(theta), solver):
        with pytest.raises(KeyboardInterrupt):
            fit(unfinished_model, Simulator(fn), checkpoint=tmp_path)
    assert outputs == [1, 1, 2, 0]


def test_a_model_that_cannot_take_the_usual_outputs_is_told_their_shape():
    with pytest.raises(ValueError, match=r"returned the shapes \[\(\(3,\),\)\]"):
        fit(model, solve := Simulator(lambda theta: solver(theta)[:3]))
    assert solve.num_runs == 3


def dose_response(x):
    height = pyro.sample("height", dist.Normal(0.0, 5.0))
    pyro.sample("y", dist.Normal(height * x.sigmoid(), 0.1).to_event(1), obs=(x / 7).exp())


ON_ANOTHER_CPU = """
import sys, torch
from pyro_laplace_vi import load
from tests.defaults.test_lost_work import dose_response
print(load(sys.argv[1], dose_response, torch.arange(-500, 500) / 128).converged)
"""


def test_a_result_opens_where_float32_rounds_differently(tmp_path):
    x = torch.arange(-500, 500) / 128
    fit(dose_response, x).save(tmp_path / "fit")
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    command = [sys.executable, "-c", ON_ANOTHER_CPU, tmp_path / "fit"]
    assert subprocess.check_output(command, env=environment).strip() == b"True"
    assert load(tmp_path / "fit", dose_response, x.nextafter(x + 1)).converged
    with pytest.raises(CheckpointError, match="differ"):
        load(tmp_path / "fit", dose_response, x.index_fill(0, torch.tensor(7), 0.0))


def test_files_follow_the_umask(tmp_path):
    earlier = os.umask(0o027)
    try:
        fit(model, Simulator(solver), checkpoint=tmp_path / "runs").save(tmp_path / "fit.npz")
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*.npz")} == {0o640}


def test_a_file_that_may_not_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    fit(model, Simulator(solver), checkpoint=tmp_path).save(tmp_path / "fit.npz")

    def forbidden(file, *_, **__):  # Permissions do not bind root, who may be running this.
        raise PermissionError(errno.EACCES, "Permission denied", str(file))

    monkeypatch.setattr("io.open", forbidden)
    with pytest.raises(PermissionError):
        load(tmp_path / "fit.npz", model, Simulator(solver))
    with pytest.raises(PermissionError):
        fit(model, Simulator(solver), checkpoint=tmp_path)


def test_a_local_umbridge_model_gets_a_config():
    import umbridge

    class Linear(umbridge.Model):
        def __call__(self, inputs, config):
            return [(config.get("factor", 1) * MATRIX @ inputs[0]).tolist()]

    assert_exact(fit(model, Simulator(Linear("forward"))))


def test_named_outputs_and_a_solvers_own_errors_cross_to_spawned_workers():
    Solution = namedtuple("Solution", ["u", "steps"])

    class Diverged(Exception):
        def __init__(self, step, size):
            super().__init__(f"It diverged at step {step}.")

    def fn(theta):
        if theta[0] < -1:
            raise Diverged(3, 1e9)
        return Solution(np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]]) @ theta, 7)

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        solve = Simulator(fn, executor=pool)
        with pytest.warns(RuntimeWarning, match="every attempt failed"):
            assert_exact(fit(model, lambda theta: solve(theta).u))
    assert "diverged at step 3" in str(solve.last_error)


class Cancelling(ThreadPoolExecutor):
    """As a cluster does when it restarts."""

    calls = 0

    def submit(self, *args):
        self.calls += 1
        if self.calls != 12:
            return super().submit(*args)
        (future := Future()).cancel()
        return future


def test_a_cancelled_run_is_explained_and_costs_no_other():
    with Cancelling(2) as pool:
        solve = Simulator(fn := Logged(), executor=pool, version="1")
        with pytest.raises(SimulatorError, match=r"cancelled a run.*Finished runs are kept"):
            fit(model, solve)
        assert_exact(fit(model, solve))
    assert fn.repeats == 0
    with pytest.raises(SimulatorError, match="takes no runs"):
        fit(model, solve, seed=1)


def test_a_future_that_dask_cancels_is_explained():
    from distributed import Future, default_client

    def cancel_all():
        client.cancel([Future(key, client) for key in list(client.futures)])

    with dask_executor() as executor:
        client, solve = default_client(), Simulator(lambda _: time.sleep(1), executor=executor)
        threading.Timer(0.5, cancel_all).start()
        with pytest.raises(SimulatorError, match="cancelled a run"):
            fit(model, solve)


def test_a_solver_may_use_autograd_and_pyro():
    def fn(theta):
        u = torch.zeros(4, dtype=torch.float64, requires_grad=True)
        energy = u @ torch.as_tensor(solver(theta)) + pyro.sample("own", dist.Normal(0.0, 1.0))
        return torch.autograd.grad(energy + (u**3).sum(), u, create_graph=True)[0]

    assert_exact(fit(model, Simulator(fn, rom=fn)))


def test_runs_that_outgrow_memory_move_to_disk_and_are_not_forgotten(monkeypatch):
    monkeypatch.setattr(
        "pyro_laplace_vi.simulators.journal.budget", SimpleNamespace(MAX_OUTPUT=5 * Y.size)
    )
    solve = Simulator(fn := Logged(), version="1")
    for _ in range(2):
        assert_exact(fit(model, solve))
    assert fn.repeats == 0
