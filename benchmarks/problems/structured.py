"""Generated models with a large latent field, written as a user would write them in Pyro."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from benchmarks.problems import fields, pyro_fields


def tensor(values):
    return torch.tensor(np.asarray(values, float), dtype=torch.get_default_dtype())


def flat(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 100.0).expand(shape).to_event(len(shape)))


def scale(name):
    return pyro.sample(name, dist.HalfNormal(1.0))


def smooth(name, differences, sd):
    pyro.factor(name, dist.Normal(0.0, sd).log_prob(differences).sum())


def local_level(steps):
    return partial(pyro_fields.local_level, tensor(*fields.local_level(steps).args))


def seasonal(steps=144, period=12):
    """A drifting level, and seasonal effects that nearly cancel over each period."""
    rng = np.random.default_rng(1)
    waves = np.sin(2 * np.pi * np.arange(steps) / period) * np.linspace(1, 2, steps)
    y = tensor(np.cumsum(0.2 * rng.normal(size=steps)) + waves + 0.4 * rng.normal(size=steps))

    def model():
        level, season = flat("level", steps), flat("season", steps)
        smooth("walk", level.diff(), scale("level_sd"))
        smooth("cycle", season.unfold(0, period, 1).sum(-1), scale("season_sd"))
        pyro.sample("y", dist.Normal(level + season, scale("sigma")).to_event(1), obs=y)

    return model


def second_order_walk(steps=150):
    """Counts around a smooth trend."""
    rng = np.random.default_rng(2)
    y = tensor(rng.poisson(np.exp(1.5 + np.sin(np.arange(steps) / 12))))

    def model():
        trend = flat("trend", steps)
        smooth("bend", trend.diff(n=2), pyro.sample("precision", dist.Gamma(1.0, 1e-4)) ** -0.5)
        pyro.sample("y", dist.Poisson(trend.exp()).to_event(1), obs=y)

    return model


def three_levels(districts=12, schools=60, classes=240, each=8):
    """Pupils pass or fail, in classes within schools within districts."""
    rng = np.random.default_rng(3)
    district, school = np.arange(schools) % districts, np.arange(classes) % schools
    room = np.arange(classes).repeat(each)
    effects = (0.6 * rng.normal(size=districts)[district] + 0.5 * rng.normal(size=schools))[school]
    x = rng.normal(size=len(room))
    logits = (effects + 0.7 * rng.normal(size=classes))[room] + 0.5 * x
    x, y = tensor(x), tensor(rng.logistic(size=len(room)) < logits)
    district, school, room = map(torch.as_tensor, (district, school, room))

    def model():
        mean, slope = (pyro.sample(name, dist.Normal(0.0, 2.0)) for name in ("mean", "slope"))
        sds = [scale(f"{level}_sd") for level in ("district", "school", "class")]
        with pyro.plate("districts", districts):
            top = pyro.sample("district", dist.Normal(mean, sds[0]))
        with pyro.plate("schools", schools):
            middle = pyro.sample("school", dist.Normal(top[district], sds[1]))
        with pyro.plate("classes", classes):
            bottom = pyro.sample("class", dist.Normal(middle[school], sds[2]))
        with pyro.plate("pupils", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=bottom[room] + slope * x), obs=y)

    return model


def space_time(side=6, steps=12):
    """Counts on a grid, whose log rate is smooth in space and in time."""
    rng = np.random.default_rng(4)
    t, i, j = np.indices((steps, side, side))
    y = tensor(rng.poisson(np.exp(1.5 + np.sin(i / 2 + t / 4) * np.cos(j / 2))))

    def model():
        start, later = flat("start", side, side), flat("later", steps - 1, side, side)
        rate = torch.cat([start[None], later])
        space, time = scale("space_sd"), scale("time_sd")
        smooth("steps", rate.diff(dim=0), time)
        smooth("rows", start.diff(dim=0), space)
        pyro.factor("columns", -(start.diff(dim=1) / space).square().sum() / 2)
        pyro.sample("y", dist.Poisson(rate.exp()).to_event(3), obs=y)

    return model


def poisson_grid(side=300):
    """Counts on a grid, under an intrinsic autoregression."""
    rng = np.random.default_rng(5)
    i, j = np.indices((side, side))
    y = tensor(rng.poisson(np.exp(1.5 + np.sin(i / 15) * np.cos(j / 20))))

    def model():
        sd, field = scale("sd"), flat("field", side, side)
        squares = field.diff(dim=0).square().sum() + field.diff(dim=1).square().sum()
        pyro.factor("icar", -squares / (2 * sd**2) - (side**2 - 1) * sd.log())
        pyro.sample("y", dist.Poisson(field.exp()).to_event(2), obs=y)

    return model
