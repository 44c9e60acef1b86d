"""Whether the data are far from what a model predicts at one point."""

from contextlib import suppress

import torch
from torch import Tensor

from ..seeding import seeded
from .batching import map_in_loop
from .joint import Joint
from .log_joint import counts, is_factor, site_log_prob
from .replay import Replay

REPLICATES = 64
# Chance alone puts data this many sds out less than once in a thousand times.
MISFIT_SDS = 4.0


@torch.no_grad()
def is_misfit(joint: Joint, row: Tensor) -> bool:
    """Compare the data's log likelihood with that of data drawn from the model.

    `row` is a point at which any simulators have run. With Gaussian noise, the data misfit if
    their chi-squared is more than twice its expectation, by more than chance explains.
    """
    if joint.layout.enumerated or not joint.layout.num_observed:
        return False

    def shortfalls(point: Tensor) -> Tensor:
        run, total = Replay(joint.layout, point).run(joint.program), point.new_zeros(REPLICATES)
        for name, msg in run.sites.items():
            is_data = msg["is_observed"] and counts(msg) and name not in joint.layout.derived
            if is_data and not is_factor(msg):
                observed = site_log_prob(run, name)
                with suppress(NotImplementedError):
                    drawn = (msg["fn"].expand(observed.shape).sample() for _ in range(REPLICATES))
                    replicas = [_log_likelihood(run, name, value) for value in drawn]
                    total = total + torch.stack(replicas) - observed.sum()
        return total

    with seeded(0):
        (gaps,) = map_in_loop(shortfalls, joint.solved(row[None]))
    # For n Gaussian observations the variance is n / 2, which is also what doubling costs.
    return bool(gaps.mean() > gaps.var() + MISFIT_SDS * gaps.std())


def _log_likelihood(run: Replay, name: str, value: Tensor) -> Tensor:
    run.sites[name] = {**run.sites[name], "value": value}
    return site_log_prob(run, name).sum()
