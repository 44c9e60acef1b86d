"""The exact posterior of the local-level model, by a Kalman smoother on a grid of its two sds."""

import numpy as np

from benchmarks.scores import Moments

VAGUE_SD = 1e3
GRID = 13


def local_level_moments(y: np.ndarray) -> dict[str, Moments]:
    """The grid is moved and narrowed until it covers 4.5 sds each way."""
    centre, width = np.full(2, np.log(np.diff(y).std() / 2)), np.full(2, 0.3)
    line = np.linspace(-4.5, 4.5, GRID)
    while True:
        logs = centre + width * np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
        log_likelihood, means, variances = _filter(y, *np.exp(2 * logs.T))
        heights = log_likelihood + (logs - np.exp(2 * logs) / 2).sum(1)
        weights = np.exp(heights - heights.max())
        weights /= weights.sum()
        last, centre = centre, weights @ logs
        sds = np.sqrt(weights @ (logs - centre) ** 2)
        if (sds > 0.7 * width).all() and (abs(centre - last) < width / 2).all():
            break
        width = np.maximum(sds, width / 5)
    drift = np.exp(2 * logs[:, 0])
    for t in range(len(y) - 2, -1, -1):
        gain = variances[t] / (variances[t] + drift)
        means[t] += gain * (means[t + 1] - means[t])
        variances[t] += gain**2 * (variances[t + 1] - variances[t] - drift)

    def mixed(mean: np.ndarray, variance: np.ndarray | float = 0.0) -> Moments:
        overall = mean @ weights
        return Moments(overall, np.sqrt(((mean - overall[..., None]) ** 2 + variance) @ weights))

    drifts, sigmas = np.exp(logs.T)
    return {"drift": mixed(drifts), "sigma": mixed(sigmas), "level": mixed(means, variances)}


def _filter(y: np.ndarray, drift: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each pair of variances, the log likelihood and the filtered means and variances.

    Each level's vague prior counts as one more reading of zero.
    """
    means, variances = np.empty((2, len(y), len(drift)))
    mean, variance, total = 0 * drift, 0 * drift + VAGUE_SD**2, 0 * drift
    for t, value in enumerate(y):
        for reading, spread in [(value, noise), (0.0, VAGUE_SD**2)][: 1 + (t > 0)]:
            error, both = reading - mean, variance + spread
            total -= (np.log(both) + error**2 / both) / 2
            mean, variance = mean + variance / both * error, variance * spread / both
        means[t], variances[t], variance = mean, variance, variance + drift
    return total, means, variances
