import multiprocessing
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.problems import black_box
from pyro_laplace_vi import CheckpointError, ConvergenceWarning, ScoreELBO, Simulator
from pyro_laplace_vi.storage import archive
from tests.fitting.test_black_box import best_decay_gaussian, decay, decay_model, numpy_decay
from tests.models import fit, kl, poor_fit


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def logged_fit(folder, log, kill_after=None):
    """Fit Darcy, and log each run's input, with whether a checkpoint already held that run."""
    problem = black_box.darcy()
    torch.set_num_threads(1)
    stored = {archive.read(file)[0].numpy().tobytes() for file in Path(folder).glob("runs/*.npz")}
    timer = threading.Timer(kill_after or 0, os.kill, (os.getpid(), signal.SIGKILL))

    timers = [] if kill_after is None else [timer]

    def solver(theta):
        if timers:
            timers.pop().start()
        time.sleep(0.002)
        with open(log, "a") as file:
            print(theta.tobytes().hex(), theta.tobytes() in stored, file=file)
        return problem.solver(theta)

    return fit(problem.model(Simulator(solver, version="1")), checkpoint=folder)


def test_a_fit_killed_twenty_times_ends_as_an_unbroken_one(tmp_path):
    unbroken = logged_fit(tmp_path / "unbroken", tmp_path / "unbroken.log")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for delay in np.random.default_rng(0).uniform(0, 0.02, 20):
        process = context.Process(
            target=logged_fit, args=(tmp_path / "run", tmp_path / "log", delay)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    resumed = logged_fit(tmp_path / "run", tmp_path / "log")
    assert torch.equal(resumed.guide.gaussian().factor, unbroken.guide.gaussian().factor)
    assert [s.num_runs for s in resumed.history] == [s.num_runs for s in unbroken.history]
    runs = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert all(held == "False" for _, held in runs)
    # A kill can lose only the one run that was on its way to the disk.
    assert unbroken.num_runs == len({theta for theta, _ in runs}) >= len(runs) - 20


@pytest.mark.parametrize("options", [dict, lambda: {"loss": ScoreELBO()}])
@poor_fit
@pytest.mark.parametrize(("version", "repeated"), [("1", 0), (None, 1)])
def test_a_finished_fit_is_read_back_with_no_seed(tmp_path, options, version, repeated):
    first, solve = (Simulator(numpy_decay, version=version) for _ in range(2))
    first = fit(decay_model(first), checkpoint=tmp_path, seed=None, **options())
    again = fit(decay_model(solve), checkpoint=tmp_path, seed=None, **options())
    assert (solve.num_runs, again.num_runs) == (repeated, first.num_runs + repeated)
    assert torch.equal(again.guide.gaussian().loc, first.guide.gaussian().loc)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_larger_budget_or_another_seed_builds_on_the_runs(tmp_path, seed):
    problem = black_box.darcy()
    with pytest.warns(ConvergenceWarning, match="max_runs"):
        fit(problem.model(Simulator(problem.solver)), checkpoint=tmp_path, max_runs=70)
    solve = Simulator(problem.solver)
    result = fit(problem.model(solve), checkpoint=tmp_path, seed=seed)
    assert result.num_runs == (0 if seed else 70) + solve.num_runs and solve.num_runs < 60
    assert kl(result.guide, black_box.best_gaussian(problem)) < 0.1


@poor_fit
def test_a_differentiable_fit_resumes_from_its_state(tmp_path):
    stopped = fit(decay_model(decay), checkpoint=tmp_path, callback=lambda step: True)
    resumed = fit(decay_model(decay), checkpoint=tmp_path)
    assert torch.equal(resumed.history[0].loc, stopped.history[0].loc)
    assert kl(resumed.guide, best_decay_gaussian()) < 1e-3


def other_solver(theta, factor=2):
    return factor * numpy_decay(theta)


@pytest.mark.parametrize("other", [decay_model(decay, 0.6), decay_model(lambda x: decay(x) + 1e-6)])
@poor_fit
def test_with_no_runs_to_share_another_models_checkpoint_is_refused(tmp_path, other):
    fit(decay_model(decay), checkpoint=tmp_path)
    with pytest.raises(CheckpointError, match="the data, priors or likelihood differ"):
        fit(other, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: decay_model(partial(lambda f, x: f(x[0]) * x[1].expand(12), Simulator(np.exp))),
            "other sizes",
        ),
        (lambda: decay_model(Simulator(partial(other_solver, factor=1.01))), "has changed"),
        (lambda: decay_model(decay), "simulator sizes"),
        (lambda: decay_model(Simulator(other_solver)), "'other_solver' has changed.*version="),
    ],
)
@poor_fit
def test_another_fits_checkpoint_is_refused_and_untouched(tmp_path, other, message):
    fit(decay_model(Simulator(numpy_decay)), checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        fit(other(), checkpoint=tmp_path)
    assert contents(tmp_path) == before


@poor_fit
def test_an_edit_that_changes_no_output_costs_one_run(tmp_path):
    fit(decay_model(Simulator(numpy_decay)), checkpoint=tmp_path)
    edited = Simulator(partial(other_solver, factor=1))
    fit(decay_model(edited), checkpoint=tmp_path)
    assert edited.num_runs == 1
    with pytest.raises(CheckpointError, match="has changed"):
        fit(decay_model(Simulator(partial(other_solver, factor=3))), checkpoint=tmp_path)


@poor_fit
def test_a_version_vouches_for_an_edited_solver(tmp_path):
    fit(decay_model(Simulator(numpy_decay, version="1")), checkpoint=tmp_path)
    edited = Simulator(lambda theta: numpy_decay(theta), version="1")
    fit(decay_model(edited), checkpoint=tmp_path)
    assert edited.num_runs == 0


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("draft")
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        fit(decay_model(decay), checkpoint=tmp_path)


def test_files_with_pickles_or_from_the_future_are_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "pickled.npz", json=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="damaged"):
        archive.read(tmp_path / "pickled.npz")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        archive.write(tmp_path / "new.npz", {})
    with pytest.raises(ValueError, match="Upgrade"):
        archive.read(tmp_path / "new.npz")
