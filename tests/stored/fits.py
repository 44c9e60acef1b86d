"""The fits whose files are kept here. Never edit them: the files are of exactly these models.

For a new format version, run `python -m tests.stored.fits` and keep the earlier folders.
"""

from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from pyro_laplace_vi import (
    AutoFullCovariance,
    AutoLaplaceFamily,
    AutoMeanField,
    AutoNestedLaplace,
    Simulator,
    fit,
)
from pyro_laplace_vi.storage.archive import VERSION

FOLDER = Path(__file__).parent
GUIDES = [AutoFullCovariance, AutoMeanField, AutoLaplaceFamily, AutoNestedLaplace]
COUNTS = torch.tensor([2, 9, 4, 14, 6, 1], dtype=torch.float64)
TIMES = np.arange(1.0, 5.0)
READINGS = torch.tensor([1.1, 0.62, 0.33, 0.2], dtype=torch.float64)


def counts():
    zero = COUNTS.new_zeros(())
    level = pyro.sample("level", dist.Normal(zero, 3.0))
    spread = pyro.sample("spread", dist.LogNormal(zero, 0.3))
    with pyro.plate("groups", len(COUNTS)):
        log_rate = pyro.sample("log_rate", dist.Normal(level, spread))
        pyro.sample("counts", dist.Poisson(log_rate.exp()), obs=COUNTS)


def decay(theta):
    return theta[0] * np.exp(-theta[1] * TIMES)


def readings(solve):
    theta = pyro.sample("theta", dist.LogNormal(READINGS.new_zeros(2), 0.5).to_event(1))
    pyro.sample("readings", dist.Normal(solve(theta), 0.05).to_event(1), obs=READINGS)


def bounded(solve):
    """Version 1 took this prior's support for the real line."""
    share = dist.Beta(READINGS.new_full((2,), 3.0), 3.0)
    prior = dist.TransformedDistribution(share, dist.transforms.AffineTransform(0.0, 4.0))
    theta = pyro.sample("theta", prior.to_event(1))
    pyro.sample("readings", dist.Normal(solve(theta), 0.02).to_event(1), obs=READINGS)


def held_out(y):
    """Version 1 ignored both the array's mask and the plate's rows."""
    level = pyro.sample("level", dist.Normal(COUNTS.new_zeros(()), 10.0))
    with pyro.plate("rows", len(y), subsample=torch.arange(4)) as rows:
        pyro.sample("y", dist.Normal(level, 1.0), obs=y[rows.numpy()])


def misread(y):
    """Version 1 lost the mask after arithmetic, and let a shifted part reach below its shift."""
    zero = COUNTS.new_zeros(())
    level = pyro.sample("level", dist.Normal(zero, 10.0))
    pyro.sample("y", dist.Normal(level, 1.0).expand([len(y)]).to_event(1), obs=y - y.mean())
    tilt = pyro.sample("tilt", dist.Normal(zero, 1.0))
    shifts = dist.transforms.AffineTransform(COUNTS.new_tensor([0.0, 3.0]), 1.0)
    parts = dist.TransformedDistribution(dist.Exponential(COUNTS.new_ones(2)), shifts)
    mixture = dist.MixtureSameFamily(dist.Categorical(logits=torch.stack([zero, tilt])), parts)
    pyro.sample("delay", mixture, obs=zero + 1)


def walk():
    """Versions 1 and 2 had no fields."""
    zero = COUNTS.new_zeros(())
    drift = pyro.sample("drift", dist.LogNormal(zero, 0.3))
    log_rate = pyro.sample("log_rate", dist.Normal(zero, 5.0).expand([len(COUNTS)]).to_event(1))
    pyro.factor("walk", dist.Normal(zero, drift).log_prob(log_rate.diff()).sum())
    pyro.sample("counts", dist.Poisson(log_rate.exp()).to_event(1), obs=COUNTS)


def two_modes(solve):
    """Since version 4, a result holds labels and the Gaussians of other modes."""
    with pyro.plate("sides", 1):
        x = pyro.sample("x", dist.Normal(COUNTS.new_zeros(()), 2.0))
        pyro.sample("y", dist.Normal(solve(x), 0.3), obs=COUNTS[2:3])


def noisy_decay(theta, rng=np.random.default_rng(0)):  # noqa: B008
    return decay(theta) + 0.03 * rng.standard_normal(len(TIMES))


MASKED_COUNTS = np.ma.masked_equal(COUNTS.numpy(), 9)


if __name__ == "__main__":
    folder = FOLDER / f"v{VERSION}"
    folder.mkdir()
    for guide in GUIDES:
        fit(counts, guide=guide(counts), seed=0).save(folder / f"{guide.__name__}.npz")
    solve = Simulator(decay, version="1")
    fit(readings, solve, seed=0, checkpoint=folder / "checkpoint").save(folder / "simulator.npz")
    solve = Simulator(decay)
    fit(bounded, solve, seed=0, checkpoint=folder / "bounded").save(folder / "bounded.npz")
    fit(two_modes, Simulator(np.square), coords={"sides": ["a"]}, seed=0).save(folder / "modes.npz")
    fit(readings, Simulator(noisy_decay), seed=0).save(folder / "noisy.npz")
    fit(readings, Simulator(decay, version="1"), seed=1, checkpoint=folder / "checkpoint")
    fit(held_out, MASKED_COUNTS, seed=0).save(folder / "held_out.npz")
    fit(misread, MASKED_COUNTS, seed=0).save(folder / "misread.npz")
    fit(walk, guide=AutoNestedLaplace(walk), seed=0).save(folder / "walk.npz")
