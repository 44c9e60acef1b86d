"""What a Simulator passes, returns, counts and remembers."""

import multiprocessing
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from torch.testing import assert_close

from pyro_laplace_vi import (
    AutoFullCovariance,
    ModelError,
    NaturalGradient,
    PathwiseELBO,
    ScoreELBO,
    Simulator,
    SimulatorError,
)
from tests.models import assert_same, fit, train

Y = torch.tensor([0.5, 1.0, 0.2])


def curve(theta):
    return np.stack([theta[..., 0], np.exp(theta[..., 1]), theta[..., 0] * theta[..., 1]], -1)


def inverse_problem(solve, y=Y, branch=False):
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 0.5).expand([2]).to_event(1))
        if branch and theta[0] > 100:
            raise AssertionError
        mean = pyro.deterministic("mean", solve(theta), event_dim=1)
        pyro.deterministic("double", 2 * theta, event_dim=1)
        pyro.sample("y", dist.Normal(mean, 0.1).to_event(1), obs=y)

    return model


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_passes_arrays_and_returns_tensors(dtype):
    torch.set_default_dtype(dtype)

    def fn(a, count):
        assert (type(a), a.dtype, a.shape, count.dtype) == (
            np.ndarray,
            np.float64,
            (2, 2),
            np.int64,
        )
        a += 1  # It is a copy.
        return a.T, float(count)

    a = torch.eye(2, dtype=torch.float32)
    first, second = Simulator(fn)(a, 3)
    assert_same(first, torch.eye(2) + 1)
    assert second.item() == 3
    assert_same(a, torch.eye(2, dtype=torch.float32))
    assert Simulator(lambda x: {"u": [x, x]})(a)["u"].shape == (2, 2, 2)


def test_never_pays_twice_for_one_input():
    solve = Simulator(curve)
    for theta in (torch.zeros(2), torch.ones(2), torch.zeros(2)):
        solve(theta)
    assert solve.num_runs == 2
    first = fit(inverse_problem(solve))
    assert first.num_runs + 2 == solve.num_runs
    assert fit(inverse_problem(solve)).num_runs == 1  # That one shows the solver to be the same.


@pytest.mark.parametrize("branch", [False, True])
def test_a_vectorised_solver_gets_each_step_whole(branch):
    sizes = []
    solve = Simulator(lambda theta: sizes.append(len(theta)) or curve(theta), vectorized=True)
    model = inverse_problem(solve, branch=branch)
    train(model, AutoFullCovariance(model), NaturalGradient(), ScoreELBO(10), 3)
    assert sizes == [1, 10, 10, 10]
    assert solve.num_runs == 31


def test_sampling_spends_runs_only_on_sites_that_are_named():
    solve = Simulator(curve)
    result = fit(inverse_problem(solve))
    assert result.sample(50).keys() == {"theta", "double"}
    assert len(result.summary()) == 4
    result.guide.median()
    assert solve.num_runs == result.num_runs
    draws = result.sample(5, sites=["theta", "mean"])
    assert_same(draws["mean"].double().numpy(), curve(draws["theta"].double().numpy()))
    assert solve.num_runs == result.num_runs + 5


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_runs_the_solver_on_each_draw(parallel):
    solve = Simulator(lambda theta: curve(theta.reshape(2)))
    guide = fit(inverse_problem(solve)).guide
    draws = Predictive(
        inverse_problem(solve, None), guide=guide, num_samples=4, parallel=parallel
    )()
    assert_same(draws["mean"].double().numpy(), curve(draws["theta"].double().numpy()))


@pytest.mark.parametrize("loss", [Trace_ELBO, PathwiseELBO])
def test_a_loss_that_needs_gradients_refuses(loss):
    model = inverse_problem(Simulator(curve))
    with pytest.raises(ModelError, match="'curve' has no gradients"):
        train(model, AutoFullCovariance(model), NaturalGradient(), loss(), 1)


def test_a_param_may_not_enter_a_simulator():
    solve = Simulator(np.sin)

    def model():
        pyro.sample("x", dist.Normal(solve(pyro.param("w", torch.ones(()))), 1.0))

    with pytest.raises(ModelError, match=r"takes a pyro\.param"):
        fit(model)


@contextmanager
def dask_executor():
    from distributed import Client, LocalCluster

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        yield client.get_executor()


@pytest.mark.parametrize(
    "pool",
    [
        lambda: ThreadPoolExecutor(3),
        lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
        dask_executor,
    ],
)
def test_results_do_not_depend_on_the_executor(pool):
    def closure(theta):  # Like a notebook's function, it cannot be imported by a worker.
        time.sleep(0.003 * abs(theta[0]))
        return np.array([theta[0], np.exp(theta[1]), theta[0] * theta[1]])

    alone = fit(inverse_problem(Simulator(closure)))
    with pool() as executor:
        pooled = fit(inverse_problem(Simulator(closure, executor=executor)))
    assert pooled.num_runs == alone.num_runs
    assert torch.equal(pooled.guide.gaussian().factor, alone.guide.gaussian().factor)


def test_eight_workers_are_busy_at_once():
    barrier, first = threading.Barrier(8, timeout=20), iter([True])

    def fn(theta):
        if not next(first, False):
            barrier.wait()
        return curve(theta)

    with ThreadPoolExecutor(8) as executor:
        result = fit(inverse_problem(Simulator(fn, executor=executor)))
    assert result.converged
    assert not barrier.broken


SERVER = """
import math, sys, umbridge
from aiohttp import web
from functools import partial

class Forward(umbridge.Model):
    def get_input_sizes(self, config): return [2]
    def get_output_sizes(self, config): return [len(self([[0, 0]], config)[0])]
    def supports_evaluate(self): return True
    def __call__(self, inputs, config):
        a, b = inputs[0]
        return [{outputs}]

web.run_app = partial(web.run_app, host="127.0.0.1")
umbridge.serve_models([Forward("forward")], int(sys.argv[1]))
"""


@contextmanager
def umbridge_server(outputs):
    """Serves a list that is computed from `a` and `b`, and yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", SERVER.format(outputs=outputs), str(port)]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_a_umbridge_model_is_a_solver():
    import umbridge

    with umbridge_server("[a, math.exp(b), a * b]") as address:
        remote = fit(inverse_problem(Simulator(umbridge.HTTPModel(address, "forward")))).guide
    assert_close(
        remote.median(), fit(inverse_problem(Simulator(curve))).guide.median(), atol=1e-3, rtol=0
    )


def test_if_every_run_fails_the_solvers_error_is_raised():
    def fn(theta):
        raise OSError("licence server is down")

    with pytest.raises(SimulatorError, match="licence server is down") as caught:
        fit(inverse_problem(Simulator(fn)))
    assert isinstance(caught.value.__cause__, OSError)


def test_an_outage_keeps_the_runs_and_blames_no_input():
    calls = iter(range(10**6))

    def fn(theta):
        if 17 <= next(calls) < 17 + 49:
            raise OSError("disk full")
        return curve(theta)

    solve = Simulator(fn)
    with pytest.raises(SimulatorError, match="disk full"):
        fit(inverse_problem(solve))
    again, unbroken = fit(inverse_problem(solve)), fit(inverse_problem(Simulator(curve)))
    assert torch.equal(again.guide.gaussian().loc, unbroken.guide.gaussian().loc)
    assert again.num_runs == unbroken.num_runs - 17 + 1


@pytest.mark.parametrize("fault", ["raise", "nan", "hang"])
def test_chance_crashes_are_retried_and_change_nothing(fault):
    calls, seen = iter(range(10**6)), set()

    def fn(theta):
        is_retry = theta.tobytes() in seen
        seen.add(theta.tobytes())
        if next(calls) % 9 == 3 and not is_retry:
            if fault == "raise":
                raise RuntimeError("node lost")
            time.sleep(2 if fault == "hang" else 0)
            return np.full(3, np.nan if fault == "nan" else 1e3)
        return curve(theta)

    result = fit(inverse_problem(Simulator(fn, timeout=0.3)))
    clean = fit(inverse_problem(Simulator(curve)))
    assert torch.equal(result.guide.gaussian().loc, clean.guide.gaussian().loc)
    assert result.num_crashes == result.num_runs - clean.num_runs > 0
    assert f"{result.num_crashes} crashed" in result.message
