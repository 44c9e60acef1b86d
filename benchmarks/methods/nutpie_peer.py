"""nutpie's NUTS at its default tuning, on the PyMC models."""

from functools import cache, partial

import arviz
import numpy as np
import nutpie
import pyarrow
import pymc as pm
from nutpie.sample import CompiledModel
from threadpoolctl import threadpool_limits

from benchmarks.methods import Compile, Fit, Fitted
from benchmarks.problems import Problem, pymc_models

CHAINS, DRAWS = 2, 500


def compiler(problem: Problem) -> Compile:
    """PyTensor keeps compiled operations on disk, so a machine's first run compiles for longer."""
    # Each chain has a thread of its own, and more threads in BLAS would compete with them.
    threadpool_limits(1, "blas")

    def compile_model() -> dict[str, Fit]:
        # The transforms already keep every parameter in its support.
        with pm.Model(check_bounds=False) as model:
            getattr(pymc_models, problem.model)(*problem.args)
        compiled = nutpie.compile_pymc_model(model)
        # The low-rank metric goes first, because its time then bounds the diagonal's worst cases.
        return {
            "low-rank": partial(_sample, compiled, adaptation="low_rank"),
            "diagonal": partial(_sample, compiled, adaptation="diag"),
        }

    return compile_model


def _sample(compiled: CompiledModel, seed: int, adaptation: str) -> Fitted:
    # The trace is raw, because converting it for ArviZ takes as long as sampling a small model.
    trace = nutpie.sample(
        compiled,
        draws=DRAWS,
        chains=CHAINS,
        seed=seed,
        progress_bar=False,
        adaptation=adaptation,
        return_raw_trace=True,
    )

    @cache  # The trace can be read only once.
    def by_chain() -> dict[str, np.ndarray]:
        tables = [pyarrow.record_batch(chain).to_pydict() for chain in trace.get_arrow_trace()[0]]
        # The tuning draws come first, and the unconstrained sites' names end in underscores.
        sites = [site for site in tables[0] if not site.endswith("__")]
        return {site: np.array([table[site][-DRAWS:] for table in tables]) for site in sites}

    def draw() -> dict[str, np.ndarray]:
        return {site: np.concatenate(chains) for site, chains in by_chain().items()}

    def effective_size() -> float:
        return min(float(sizes.min()) for sizes in arviz.ess(by_chain(), method="bulk").values())

    return Fitted(draw, effective_size=effective_size)
