"""A table of posterior moments and quantiles."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from .columns import Columns
from .labels import Labels

if TYPE_CHECKING:
    import pandas as pd

PERCENTILES = (5, 50, 95)


def summarise(sites: list[Columns], estimates: dict[str, Tensor], labels: Labels) -> pd.DataFrame:
    """One row for each entry of each site, and then of each point estimate, which has no sd."""
    import pandas as pd  # Importing it takes longer than most fits.

    titles = ["mean", "sd", *(f"{p}%" for p in PERCENTILES)]
    blocks, index = [np.zeros((0, len(titles)))], [row for site in sites for row in site.rows]
    for site in sites:
        rows = np.sort(np.ascontiguousarray(site.values.T, dtype=np.float64))
        ranks = [round(p / 100 * (len(site.values) - 1)) for p in PERCENTILES]
        blocks.append(np.column_stack([rows.mean(1), rows.std(1, ddof=1), rows[:, ranks]]))
    for name, value in estimates.items():
        own = Columns.of(name, value[None], labels)
        blocks.append(np.pad(own.values.T, [(0, 0), (0, len(titles) - 1)], constant_values=np.nan))
        index += own.rows
    return pd.DataFrame(np.concatenate(blocks), index=index, columns=titles)
