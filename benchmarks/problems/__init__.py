"""Data and models. The data are NumPy, so that no worker has to load both torch and jax."""

from typing import NamedTuple

import numpy as np

# Proper stand-ins for flat priors: the sd of a Normal, and the scale of a HalfCauchy.
FLAT_SD = 1e6
FLAT_SCALE = 1e3


class Problem(NamedTuple):
    """A model's name in ``pyro_<collection>`` and its twins for the peers, and its arguments."""

    model: str
    args: tuple[np.ndarray | int, ...]
    collection: str = "models"
