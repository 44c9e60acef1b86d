"""A table of posterior moments and quantiles."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from .labels import Labels

if TYPE_CHECKING:
    import pandas as pd

PERCENTILES = (5, 50, 95)


def summarise(draws: dict[str, Tensor], labels: Labels) -> pd.DataFrame:
    """One row for each entry of each site."""
    import pandas as pd  # Importing it takes longer than most fits.

    blocks = []
    for values in draws.values():
        rows = np.sort(values.reshape(len(values), -1).T.double().contiguous().cpu().numpy())
        ranks = [round(p / 100 * (len(values) - 1)) for p in PERCENTILES]
        blocks.append(np.column_stack([rows.mean(1), rows.std(1, ddof=1), rows[:, ranks]]))
    columns = ["mean", "sd", *(f"{p}%" for p in PERCENTILES)]
    return pd.DataFrame(np.concatenate(blocks), index=labels.rows(draws), columns=columns)
