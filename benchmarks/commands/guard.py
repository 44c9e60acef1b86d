"""Errors, evaluations, simulator runs and seconds of every kind of fit, beside a saved run."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import torch
from pyro.infer import SVI, Predictive
from torch._C import _functorch

from benchmarks.output import Record, cell, collect, command_parser, print_table
from benchmarks.problems.guarded import CASES, Case
from benchmarks.scores import NUM_DRAWS, draw_errors
from benchmarks.trials import held_draws
from pyro_laplace_vi import Simulator, fit
from pyro_laplace_vi.recording.function import RecordedFunction

SAVED = Path(__file__).parents[1] / "guard.csv"
# A median over seeds is worse if it passes the saved seeds' worst by this much, or by this factor.
ERROR_NOISE = 0.03
COUNT_NOISE = 1.15
_REPLAY = RecordedFunction.__call__
ERRORS, COUNTS = ["mean_error", "sd_error"], ["evaluations", "runs"]


def main(argv: list[str]) -> None:
    parser = command_parser("guard", __doc__)
    parser.add_argument("posteriordb", type=Path, help="the folder that holds posterior_database/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--save", action="store_true", help="make this run the saved one")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    runs = collect(
        _run(options.posteriordb, options.only, options.seeds), options.out / "guard.json"
    )
    saved = pd.read_csv(SAVED) if SAVED.exists() else runs
    table = _compare(runs, saved)
    print_table("Medians over seeds, with the saved run's in brackets", table)
    if options.save:
        others = saved[~saved["case"].isin(options.only)]
        pd.concat([others, runs]).to_csv(SAVED, index=False, float_format="%.3g")
    elif table["worse in"].any():
        sys.exit("Some fits are worse than in the saved run.")


def _run(root: Path, names: list[str], seeds: int) -> Iterator[Record]:
    for name in names:
        for seed in range(seeds):
            pyro.clear_param_store()
            case = CASES[name](root)
            yield {"case": name, "seed": seed, **_trial(case, seed)}


def _trial(case: Case, seed: int) -> Record:
    model, start = _Counted(case.model), time.perf_counter()
    RecordedFunction.__call__ = model.counting(_REPLAY)
    guide, sites = case.guide and case.guide(model), list(case.reference)
    if case.loop is None:
        result = fit(model, *case.args, guide=guide, seed=seed, progress=False)
        is_trusted = result.converged and result.diagnosis.adequate is not False
        draw = lambda: result.sample(held_draws(result), sites=sites)  # noqa: E731
    else:
        pyro.set_rng_seed(seed)
        svi, is_trusted = SVI(model, guide, case.loop.optim(), case.loop.loss()), True
        for _ in range(case.loop.steps):
            svi.step(*case.args)
        draw = lambda: Predictive(guide, num_samples=NUM_DRAWS, parallel=True)(*case.args)  # noqa: E731
    record = {
        "seconds": time.perf_counter() - start,
        "evaluations": model.points,
        "runs": sum(arg.num_runs for arg in case.args if isinstance(arg, Simulator)),
        "warned": not is_trusted,
    }
    return record | draw_errors(draw(), case.reference)._asdict()


class _Counted:
    """A model that counts the points at which it is run, alone, under vmap or from a recording."""

    def __init__(self, model: Callable[..., None]) -> None:
        self.model, self.points = model, 0

    def __call__(self, *args: Any) -> None:
        maps = (i for i in _functorch.get_interpreter_stack() or () if i.key().name == "Vmap")
        self.points += math.prod(_functorch.CVmapInterpreterPtr(i).batchSize() for i in maps)
        self.model(*args)

    def counting(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        def counted(function: RecordedFunction, x: torch.Tensor, *others: Any) -> Any:
            self.points += len(x)
            return replay(function, x, *others)

        return counted


def _compare(runs: pd.DataFrame, saved: pd.DataFrame) -> pd.DataFrame:
    columns = [*ERRORS, *COUNTS, "warned", "seconds"]
    now, then = (
        frame.astype({"warned": float}).groupby("case", sort=False)[columns]
        for frame in (runs, saved)
    )
    medians, worst = now.median(), then.max().reindex(now.median().index)
    limits = pd.concat(
        [worst[[*ERRORS, "warned"]] + ERROR_NOISE, worst[COUNTS] * COUNT_NOISE], axis=1
    )
    is_worse = medians[limits.columns] > limits
    before = then.median().reindex(medians.index)
    table = medians.map(cell) + " (" + before.map(cell) + ")"
    table["worse in"] = is_worse.apply(lambda row: ", ".join(row.index[row]), axis=1)
    return table.reset_index()
