"""What a second fit of a solver costs, and how many rounds a fit takes on a cluster."""

from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryDirectory

from benchmarks.output import Record
from benchmarks.problems import awkward_solvers, black_box
from benchmarks.rounds import counted_rounds
from benchmarks.scores import draw_errors
from benchmarks.trials import held_draws
from pyro_laplace_vi import Result, Simulator, fit

WORKERS = 64


def _error(result: Result, truth: awkward_solvers.Truth) -> float:
    return max(draw_errors(result.sample(held_draws(result)), truth))


def refits(seeds: int) -> Iterator[Record]:
    """A new Simulator on the first fit's folder: its share of that fit's runs, and its error"""
    decay, wider = awkward_solvers.decay(0.0), awkward_solvers.decay(0.0, 0.06)
    darcy, truth = black_box.darcy(20), awkward_solvers.darcy_truth
    cases = {
        "d = 2, noise 20% larger": (decay, wider, wider.truth(), 0),
        "d = 2, new seed": (decay, decay, decay.truth(), 100),
        "d = 20, noise 20% larger": (darcy, replace(darcy, noise=0.0024), truth(20, 0.0024), 0),
        "d = 20, new seed": (darcy, darcy, truth(20), 100),
    }
    for name, (first, second, reference, shift) in cases.items():
        for seed in range(seeds):
            solvers = Simulator(first.solver), Simulator(first.solver)
            with TemporaryDirectory() as folder:
                for problem, solve, own in zip((first, second), solvers, (seed, seed + shift)):
                    result = fit(problem.model(solve), seed=own, checkpoint=folder, progress=False)
            runs = {"first runs": solvers[0].num_runs, "runs": solvers[1].num_runs}
            share, error = runs["runs"] / runs["first runs"], _error(result, reference)
            yield {"problem": name, "seed": seed, **runs, "share": share, "error": error}


def rounds_on_dask(seeds: int) -> Iterator[Record]:
    """Rounds on a local Dask cluster of 64 threads, with the run that sets the model up"""
    from distributed import Client

    six, darcy = awkward_solvers.experiments(), black_box.darcy()
    cases = {
        "six experiments": (six, six.truth(), None),
        "Darcy": (darcy, awkward_solvers.darcy_truth(10), None),
        "Darcy, batch_size=64": (darcy, awkward_solvers.darcy_truth(10), WORKERS),
    }
    with Client(n_workers=2, threads_per_worker=WORKERS // 2, dashboard_address=None) as client:
        for name, (problem, truth, size) in cases.items():
            for seed in range(seeds):
                solve = Simulator(problem.solver, executor=client.get_executor(), batch_size=size)
                with counted_rounds() as jobs:
                    result = fit(problem.model(solve), seed=seed, progress=False)
                rounds = sum(-(-count // WORKERS) for count in jobs)
                figures = {"rounds": rounds, "runs": sum(jobs), "error": _error(result, truth)}
                yield {"problem": name, "seed": seed, **figures}
