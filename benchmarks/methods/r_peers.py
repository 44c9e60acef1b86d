"""Point estimates of mixed models by R's glmmTMB and lme4, which `Rscript` must find."""

import subprocess
import tempfile
from io import StringIO
from pathlib import Path

import pandas as pd

from benchmarks.problems.fields import MIXED_MODELS, lme4_data

SCRIPT = """
args <- commandArgs(TRUE)
suppressMessages({library(lme4); library(glmmTMB)})
data <- read.csv(args[1], stringsAsFactors = TRUE)
formula <- as.formula(args[2])
tmb <- system.time(glmmTMB(formula, data, args[3]))[["elapsed"]]
lme <- system.time(
  fit <- if (args[3] == "gaussian") lmer(formula, data) else glmer(formula, data, args[3])
)[["elapsed"]]
sds <- as.data.frame(VarCorr(fit))
values <- c(glmmTMB = tmb, lme4 = lme, setNames(sds$sdcor, paste0("sd_", sds$grp)))
write.csv(data.frame(name = names(values), value = values), row.names = FALSE)
"""


def fit_in_r(name: str) -> pd.Series:
    """Each package's seconds, without starting R or reading the data, and lme4's sds."""
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "data.csv"), Path(folder, "fit.R")
        lme4_data(name).to_csv(data)
        script.write_text(SCRIPT)
        command = ["Rscript", str(script), str(data), *MIXED_MODELS[name]]
        output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    values = pd.read_csv(StringIO(output), index_col="name")["value"]
    return values.rename({"sd_Residual": "sigma"})
