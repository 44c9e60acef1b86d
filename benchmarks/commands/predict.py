"""Time and memory of `result.predict`, beside Pyro's sequential `Predictive`."""

import time
from collections.abc import Callable

import torch
from pyro.infer import Predictive

from benchmarks.commands.interfaces import counts, generate, logistic
from benchmarks.isolation import in_fresh_process
from benchmarks.memory import peak_mb, reset_peak
from benchmarks.output import Record, collect, command_parser, print_table
from pyro_laplace_vi import fit

MODELS = {model.__name__: model for model in (counts, logistic)}
NUM_DRAWS, NUM_LATENTS = 1000, 20


def main(argv: list[str]) -> None:
    parser = command_parser("predict", __doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 1000, 10_000, 100_000])
    options = parser.parse_args(argv)
    records = (in_fresh_process(_measure, name, rows) for name in MODELS for rows in options.rows)
    table = collect(records, options.out / "predict.json")
    print_table(f"The first {NUM_DRAWS:,} predictions of new rows after a fit", table)


def _measure(name: str, rows: int) -> Record:
    torch.set_default_dtype(torch.float64)
    model = MODELS[name]
    *inputs, _ = args = generate(model, NUM_LATENTS)
    result = fit(model, *args, seed=0, progress=False)
    chosen = torch.randint(len(args[-1]), (rows,))
    new = [value[chosen] if isinstance(value, torch.Tensor) else value for value in inputs]
    seconds, mb = _cost(lambda: result.predict(*new, None, num_samples=NUM_DRAWS))
    predictive = Predictive(
        model, guide=result.posterior, num_samples=NUM_DRAWS, return_sites=["y"]
    )
    peer_seconds, peer_mb = _cost(lambda: predictive(*new, None))
    return {
        "model": name,
        "rows": rows,
        "seconds": seconds,
        "Predictive's time / ours": peer_seconds / seconds,
        "MB returned": 8 * rows * NUM_DRAWS / 1e6,
        "peak rise, MB": mb,
        "Predictive's peak rise, MB": peer_mb,
    }


def _cost(call: Callable[[], object]) -> tuple[float, float]:
    reset_peak()
    before, start = peak_mb(), time.perf_counter()
    call()
    return time.perf_counter() - start, peak_mb() - before
