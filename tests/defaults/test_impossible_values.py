"""Whatever Pyro's validation would refuse has no density."""

import inspect
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import AffineTransform, ExpTransform
from pyro.infer import Predictive, Trace_ELBO

from pyro_laplace_vi import AutoFullCovariance, ModelError, NaturalGradient, ScoreELBO
from tests.models import fit, train


def shifted_exponential(shift, rate=1.0):
    return dist.TransformedDistribution(dist.Exponential(rate), AffineTransform(shift, 1.0))


def grid_moments(log_density, low, high):
    x = torch.linspace(low, high, 20001, dtype=torch.float64)
    weights = log_density(x).softmax(0)
    return (weights @ x).item(), (weights @ (x - weights @ x) ** 2).sqrt().item()


@pytest.mark.parametrize(
    ("prior", "low", "high", "mean"),
    [
        (lambda: shifted_exponential(2.0), 2, torch.inf, 3.0),
        (lambda: shifted_exponential(2.0).expand([3]).to_event(1), 2, torch.inf, 3.0),
        (
            lambda: dist.TransformedDistribution(dist.Gamma(4.0, 2.0), AffineTransform(1.0, -1.0)),
            -torch.inf,
            1,
            -1.0,
        ),
        (
            lambda: dist.TransformedDistribution(dist.Beta(2.0, 6.0), AffineTransform(10.0, 4.0)),
            10,
            14,
            11.0,
        ),
        (
            lambda: dist.TransformedDistribution(
                dist.Normal(0.0, 0.5), [ExpTransform(), AffineTransform(5.0, 1.0)]
            ),
            5,
            torch.inf,
            6.133,
        ),
    ],
)
def test_a_transformed_prior_keeps_to_its_true_support(prior, low, high, mean):
    result = fit(lambda: pyro.sample("x", prior()))
    draws = result.sample(8000)["x"]
    assert low <= draws.min() and draws.max() <= high
    assert draws.mean().item() == pytest.approx(mean, abs=0.06)
    quartiles = result.guide.quantiles([0.25, 0.75])["x"]
    assert quartiles.flatten(0)[0].item() == pytest.approx(draws.quantile(0.25).item(), abs=0.05)


def test_a_transformed_support_may_follow_another_latent():
    def model():
        pyro.sample("later", shifted_exponential(pyro.sample("start", dist.Normal(3.0, 1.0)), 4.0))

    guide = AutoFullCovariance(model)
    train(model, guide, NaturalGradient(), Trace_ELBO(), 20)
    fitted = fit(model)
    for draws in (fitted.sample(4000), Predictive(model, guide=guide, num_samples=200)()):
        assert (draws["later"] >= draws["start"]).all()
    assert fitted.sample(4000)["later"].mean().item() == pytest.approx(3.25, abs=0.05)


WAITS = 2 + torch.linspace(0.0, 3.0, 20)


@pytest.mark.parametrize(
    "observe",
    [
        lambda shift: pyro.sample("y", shifted_exponential(shift), obs=WAITS),
        lambda shift: pyro.sample("y", dist.Exponential(1.0), obs=WAITS - shift),
        lambda shift: pyro.factor("y", dist.Exponential(1.0).log_prob(WAITS - shift)),
    ],
)
@pytest.mark.parametrize("centre", [0.0, 4.0])
def test_a_shift_cannot_pass_the_data(observe, centre):
    def model():
        shift = pyro.sample("shift", dist.Normal(centre, 5.0))
        with pyro.plate("rows", len(WAITS)):
            observe(shift)

    draws = fit(model).sample(2000)["shift"]
    # The posterior is 2 less an exponential with a rate near 20.
    assert draws.max() <= 2
    assert [draws.mean(), draws.std()] == pytest.approx([1.95, 0.05], abs=0.005)


SHARES = torch.linspace(0.2, 0.8, 12)
COUNTED = torch.arange(12) < 10


class Wrapped(dist.TorchDistribution):
    """A user's distribution, which declares nothing about its parameter."""

    arg_constraints, support = {}, dist.constraints.unit_interval

    def __init__(self, a):
        self.a = a
        super().__init__(torch.Size([12]))

    def log_prob(self, value):
        return dist.Beta(self.a, 2.0).log_prob(value) * COUNTED


def masked_by_handler(a):
    with pyro.poutine.mask(mask=COUNTED):
        # A row that is masked out may hold any parameter.
        pyro.sample("y", dist.Beta(a, torch.where(COUNTED, 2.0, -0.5)), obs=SHARES)


@pytest.mark.parametrize(
    "observe",
    [
        masked_by_handler,
        lambda a: pyro.sample("y", dist.Beta(a, 2.0).mask(COUNTED), obs=SHARES),
        lambda a: pyro.factor("y", dist.Beta(a, 2.0).log_prob(SHARES) * COUNTED),
        lambda a: pyro.factor(
            "y", torch.distributions.Beta(a, 2.0).expand([12]).log_prob(SHARES) * COUNTED
        ),
        lambda a: pyro.sample("y", Wrapped(a), obs=SHARES),
    ],
)
def test_a_concentration_with_a_normal_prior_stays_positive(observe):
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", 12):
            observe(a)

    mean, sd = grid_moments(
        lambda a: dist.Beta(a[:, None], 2.0).log_prob(SHARES[:10].double()).sum(1) - a**2 / 200,
        1e-3,
        10,
    )
    draws = fit(model).sample(4000)["a"]
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((mean, sd), abs=0.15 * sd)


SOME_MISSING = torch.tensor([-1.0, 0.5, 0.7, 0.2] * 10)
PRESENT = SOME_MISSING > 0


@pytest.mark.parametrize(
    "total",
    [
        lambda fn: fn.mask(PRESENT).log_prob(SOME_MISSING).sum(),
        lambda fn: fn.log_prob(SOME_MISSING)[PRESENT].sum(),
        lambda fn: (fn.log_prob(SOME_MISSING) * PRESENT).sum(),
        lambda fn: torch.where(PRESENT, fn.log_prob(SOME_MISSING), 0.0).sum(),
        lambda fn: (fn.log_prob(SOME_MISSING).exp() + ~PRESENT).log().sum(),
    ],
)
def test_a_model_may_discard_the_impossible_entries_of_its_own_log_prob(total):
    def model():
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        pyro.deterministic("only reported", dist.Exponential(1.0).cdf(2 - rate))
        pyro.factor("y", total(dist.Exponential(rate)))

    assert fit(model).summary()["mean"]["rate"] == pytest.approx(31 / 15, abs=0.01)


def test_a_models_distributions_keep_their_classes_and_their_methods_arguments():
    class Tails(dist.TorchDistribution):
        arg_constraints = {}

        def log_prob(self, pair, weight):
            return -weight * (pair[0] - pair[1].sum()) ** 2

    def model():
        x, kept[:] = pyro.sample("x", dist.Normal(0.0, 1.0)), [dist.Gamma(2.0, 1.0)]
        assert type(kept[0]) is dist.Gamma
        pyro.factor("f", Tails().log_prob(pair=(x, torch.ones(2)), weight=0.5))

    kept, methods = [], (dist.Gamma.log_prob, torch.distributions.Distribution.__init__)
    assert fit(model).summary()["mean"]["x"] == pytest.approx(1, abs=0.01)
    assert methods == (dist.Gamma.log_prob, torch.distributions.Distribution.__init__)
    assert pickle.loads(pickle.dumps(kept[0])).rate == 1


def test_impossible_entries_of_a_factor_that_are_not_discarded_are_named():
    def model():
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        pyro.factor("y", dist.Exponential(rate).log_prob(SOME_MISSING).sum())

    with pytest.raises(ModelError, match=r"'y'.*outside a distribution's support"):
        fit(model)


def test_a_masked_mixture_of_transformed_priors_keeps_to_their_support():
    def model():
        parts = shifted_exponential(2.0), shifted_exponential(2.0, 2.0)
        x = pyro.sample("x", dist.MaskedMixture(torch.tensor(True), *parts))
        pyro.sample("y", dist.Normal(x, 0.1), obs=torch.tensor(1.0))

    assert 2 < fit(model).guide.median()["x"] < 2.05


def test_each_component_of_a_mixture_has_its_own_support():
    y, shifts = torch.tensor([0.5, 1.0, 1.5, 2.0, 5.5, 6.0] * 5), torch.tensor([0.0, 5.0])

    def model():
        weight = pyro.sample("logit", dist.Normal(0.0, 2.0))
        mixing = dist.Categorical(logits=torch.stack([0 * weight, weight]))
        with pyro.plate("rows", len(y)):
            parts = shifted_exponential(shifts, torch.ones(2))
            pyro.sample("y", dist.MixtureSameFamily(mixing, parts), obs=y)

    def log_density(logit):
        late = logit.sigmoid()[:, None]
        density = (1 - late) * (-y).exp() + late * (5 - y).exp() * (y > 5)
        return density.log().sum(1) - logit**2 / 8

    mean, sd = grid_moments(log_density, -5, 5)
    assert fit(model).sample(4000)["logit"].mean().item() == pytest.approx(mean, abs=0.1 * sd)


def test_an_enumerated_count_may_bound_the_data():
    seen = torch.tensor([[3.0], [5.0], [4.0]]).expand(3, 10)

    def model():
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        with pyro.plate("sites", 10, dim=-1):
            prior = dist.Categorical(logits=torch.zeros(9))
            count = pyro.sample("count", prior, infer={"enumerate": "parallel"})
            with pyro.plate("visits", 3, dim=-2):
                pyro.sample("y", dist.Binomial(count, chance), obs=seen)

    def log_density(chance):
        each = dist.Binomial(torch.arange(5.0, 9)[:, None], chance[:, None, None]).log_prob(
            seen[:, 0]
        )
        return 10 * each.sum(-1).logsumexp(-1)

    mean, sd = grid_moments(log_density, 0.01, 0.99)
    assert fit(model).summary()["mean"]["chance"] == pytest.approx(mean, abs=0.2 * sd)


def test_data_outside_a_transformed_support_are_named():
    def model():
        pyro.sample("y", shifted_exponential(3.0, pyro.sample("r", dist.Gamma(2, 2))), obs=WAITS)

    with pytest.raises(ModelError, match=r"'y'.*7 of its values lie outside its support"):
        fit(model)


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze(-1)


# A valid value for each argument, by its name.
SCALARS = {
    **dict.fromkeys(["scale", "rate", "temperature", "asymmetry", "softness", "high"], 1.5),
    **dict.fromkeys(["concentration", "concentration0", "concentration1", "alpha", "eta"], 2.5),
    **dict.fromkeys(["phi_concentration", "psi_concentration", "df", "df1", "df2"], 4.5),
    **dict.fromkeys(["loc", "low", "phi_loc", "psi_loc", "logits", "predictor", "skew"], 0.2),
    **dict.fromkeys(["probs", "gate", "correlation", "multiplicative_noise_scale"], 0.3),
    "total_count": 5.0,
    "stability": 1.7,
}
VECTOR, SIMPLEX, PAIRS = tensor(1.5, 2.5), tensor(0.3, 0.7), tensor([1.5, 2.5], [0.5, 2.0])
FACTOR = tensor([1.5, 0.0], [0.5, 2.0])


def scalars(cls, *names):
    return cls, {name: tensor(SCALARS[name]) for name in names}


def normals(scale, *shape):
    return dist.Normal(0.0, scale).expand(shape).to_event(1)


def linear_dynamics(cls, *first):
    one = torch.ones(1, 1, dtype=torch.float64)
    return (
        lambda scale: cls(
            *first, normals(scale, 1), one, normals(scale, 3, 1), one, normals(scale, 1)
        ),
        {"scale": tensor(1.5)},
    )


def gamma_gaussian_hmm(concentration):
    one, noise = torch.ones(1, 1), dist.MultivariateNormal(torch.zeros(1), torch.eye(1))
    steps = noise.expand([3])
    return dist.GammaGaussianHMM(dist.Gamma(concentration, 1.0), noise, one, steps, one, noise)


def gaussian_mrf(scale_tril):
    first = dist.MultivariateNormal(torch.zeros(1), torch.eye(1))
    pair = dist.MultivariateNormal(torch.zeros(2), scale_tril=scale_tril)
    return dist.GaussianMRF(first, pair.expand([3]), pair)


def around_gamma(build):
    return lambda concentration: build(dist.Gamma(concentration, 1.0)), {
        "concentration": tensor(2.5)
    }


# How to build each distribution whose required arguments are not all in SCALARS.
SPECIAL = {
    "AVFMultivariateNormal": (
        dist.AVFMultivariateNormal,
        {"loc": VECTOR, "scale_tril": FACTOR, "control_var": PAIRS[:, None]},
    ),
    "Bernoulli": scalars(dist.Bernoulli, "probs"),
    "BetaBinomial": scalars(dist.BetaBinomial, "concentration1", "concentration0", "total_count"),
    "Binomial": scalars(dist.Binomial, "total_count", "probs"),
    "Categorical": (dist.Categorical, {"probs": SIMPLEX}),
    "CoalescentTimes": (
        lambda rate: dist.CoalescentTimes(tensor(0.0, 1.0, 2.0), rate),
        {"rate": tensor(1.5)},
    ),
    "CoalescentTimesWithRate": (
        lambda rate_grid: dist.CoalescentTimesWithRate(tensor(0.0, 1.0, 2.0), rate_grid),
        {"rate_grid": tensor(1.5, 1.0, 2.0)},
        tensor(-1.0, 0.5),
    ),
    "ContinuousBernoulli": scalars(dist.ContinuousBernoulli, "probs"),
    "Dirichlet": (dist.Dirichlet, {"concentration": VECTOR}),
    "DirichletMultinomial": (
        dist.DirichletMultinomial,
        {"concentration": VECTOR, "total_count": tensor(5.0)},
    ),
    "DiscreteHMM": (
        *around_gamma(lambda gamma: dist.DiscreteHMM(VECTOR, PAIRS, gamma.expand([3, 2]))),
        tensor(1.0, 2.0, 0.5),
    ),
    "ExpandedDistribution": around_gamma(lambda gamma: dist.ExpandedDistribution(gamma, (2,))),
    "ExtendedBetaBinomial": scalars(dist.ExtendedBetaBinomial, "concentration1", "concentration0"),
    "ExtendedBinomial": scalars(dist.ExtendedBinomial, "total_count", "probs"),
    "FoldedDistribution": (
        lambda df: dist.FoldedDistribution(dist.StudentT(df)),
        {"df": tensor(4.5)},
    ),
    "GammaGaussianHMM": (gamma_gaussian_hmm, {"concentration": tensor(2.5)}, torch.ones(3, 1)),
    "GaussianHMM": (*linear_dynamics(dist.GaussianHMM), torch.ones(3, 1)),
    "GaussianMRF": (gaussian_mrf, {"scale_tril": FACTOR}, torch.ones(3, 1)),
    "GaussianScaleMixture": (
        dist.GaussianScaleMixture,
        {"coord_scale": VECTOR, "component_logits": VECTOR, "component_scale": VECTOR},
    ),
    "Geometric": scalars(dist.Geometric, "probs"),
    "GroupedNormalNormal": (
        lambda **scales: dist.GroupedNormalNormal(VECTOR, **scales, group_idx=torch.arange(2)),
        {"prior_scale": VECTOR, "obs_scale": VECTOR},
        VECTOR,
    ),
    "Independent": around_gamma(lambda gamma: gamma.expand([2]).to_event(1)),
    "IndependentHMM": (
        lambda scale: dist.IndependentHMM(linear_dynamics(dist.GaussianHMM)[0](scale).expand([2])),
        {"scale": tensor(1.5)},
        torch.ones(3, 2),
    ),
    "LKJ": (lambda concentration: dist.LKJ(2, concentration), {"concentration": tensor(2.5)}),
    "LKJCholesky": (
        lambda concentration: dist.LKJCholesky(2, concentration),
        {"concentration": tensor(2.5)},
    ),
    "LKJCorrCholesky": (lambda eta: dist.LKJCorrCholesky(2, eta), {"eta": tensor(2.5)}),
    "LogNormalNegativeBinomial": (
        *scalars(
            dist.LogNormalNegativeBinomial, "total_count", "logits", "multiplicative_noise_scale"
        ),
        tensor(2.0),
    ),
    "LogisticNormal": (dist.LogisticNormal, {"loc": VECTOR, "scale": VECTOR}),
    "LowRankMultivariateNormal": (
        dist.LowRankMultivariateNormal,
        {"loc": VECTOR, "cov_factor": PAIRS, "cov_diag": VECTOR},
    ),
    "MaskedDistribution": around_gamma(lambda gamma: gamma.mask(torch.tensor([True, False]))),
    "MaskedMixture": around_gamma(
        lambda gamma: dist.MaskedMixture(torch.tensor([True, False]), gamma, dist.Exponential(1.0))
    ),
    "MixtureOfDiagNormals": (
        dist.MixtureOfDiagNormals,
        {"locs": PAIRS, "coord_scale": PAIRS, "component_logits": VECTOR},
    ),
    "MixtureOfDiagNormalsSharedCovariance": (
        dist.MixtureOfDiagNormalsSharedCovariance,
        {"locs": PAIRS, "coord_scale": VECTOR, "component_logits": VECTOR},
    ),
    "MixtureSameFamily": around_gamma(
        lambda gamma: dist.MixtureSameFamily(dist.Categorical(SIMPLEX), gamma.expand([2]))
    ),
    "Multinomial": (lambda probs: dist.Multinomial(5, probs), {"probs": SIMPLEX}),
    "MultivariateNormal": (dist.MultivariateNormal, {"loc": VECTOR, "scale_tril": FACTOR}),
    "MultivariateStudentT": (
        dist.MultivariateStudentT,
        {"df": tensor(4.5), "loc": VECTOR, "scale_tril": FACTOR},
    ),
    "NanMaskedMultivariateNormal": (
        dist.NanMaskedMultivariateNormal,
        {"loc": VECTOR, "covariance_matrix": FACTOR @ FACTOR.T},
    ),
    "NegativeBinomial": scalars(dist.NegativeBinomial, "total_count", "probs"),
    "OMTMultivariateNormal": (dist.OMTMultivariateNormal, {"loc": VECTOR, "scale_tril": FACTOR}),
    "OneHotCategorical": (dist.OneHotCategorical, {"probs": SIMPLEX}),
    "OneHotCategoricalStraightThrough": (dist.OneHotCategoricalStraightThrough, {"probs": SIMPLEX}),
    "OrderedLogistic": (dist.OrderedLogistic, {"predictor": tensor(0.2), "cutpoints": VECTOR}),
    "ProjectedNormal": (dist.ProjectedNormal, {"concentration": VECTOR}),
    **{
        name: scalars(getattr(dist, name), "temperature", "probs")
        for name in ["RelaxedBernoulli", "RelaxedBernoulliStraightThrough"]
    },
    **{
        name: (getattr(dist, name), {"temperature": tensor(1.5), "probs": SIMPLEX})
        for name in ["RelaxedOneHotCategorical", "RelaxedOneHotCategoricalStraightThrough"]
    },
    "SineBivariateVonMises": scalars(
        dist.SineBivariateVonMises,
        *["phi_loc", "psi_loc", "phi_concentration", "psi_concentration", "correlation"],
    ),
    "SineSkewed": (
        lambda skewness: dist.SineSkewed(dist.VonMises(0 * VECTOR, VECTOR).to_event(1), skewness),
        {"skewness": SIMPLEX / 2},
    ),
    "SkewLogistic": scalars(dist.SkewLogistic, "loc", "scale", "asymmetry"),
    "SoftAsymmetricLaplace": scalars(
        dist.SoftAsymmetricLaplace, "loc", "scale", "asymmetry", "softness"
    ),
    "Stable": scalars(dist.Stable, "stability", "skew", "scale"),
    "StableWithLogProb": scalars(dist.StableWithLogProb, "stability", "skew", "scale"),
    "StudentT": scalars(dist.StudentT, "df", "scale"),
    "TransformedDistribution": around_gamma(
        lambda gamma: dist.TransformedDistribution(gamma, AffineTransform(1.0, 2.0))
    ),
    "VonMises3D": (dist.VonMises3D, {"concentration": tensor(1.0, 2.0, 0.5)}, tensor(1.0, 0, 0)),
    "Wishart": (dist.Wishart, {"df": tensor(4.5), "covariance_matrix": FACTOR @ FACTOR.T}),
    "ZeroInflatedDistribution": (
        lambda rate, gate: dist.ZeroInflatedDistribution(dist.Poisson(rate), gate=gate),
        scalars(None, "rate", "gate")[1],
    ),
    "ZeroInflatedNegativeBinomial": scalars(
        dist.ZeroInflatedNegativeBinomial, "total_count", "probs", "gate"
    ),
    "ZeroInflatedPoisson": scalars(dist.ZeroInflatedPoisson, "rate", "gate"),
}
ABSTRACT = {"Distribution", "TorchDistribution", "ExponentialFamily", "Rejector"}
WITHOUT_A_DENSITY = {"Delta", "Empirical", "LinearHMM", "Unit", "ImproperUniform"}
# Any real numbers will do for their parameters.
UNCONSTRAINED = {"OneOneMatching", "OneTwoMatching", "SpanningTree", "TruncatedPolyaGamma"}
EXPORTED = sorted(
    {
        n
        for n in dist.__all__
        if inspect.isclass(c := getattr(dist, n)) and issubclass(c, dist.Distribution)
    }
    - (ABSTRACT | WITHOUT_A_DENSITY | UNCONSTRAINED)
)


def recipe(name):
    """A distribution's builder, valid arguments for it, and a value in its support."""
    parameters = inspect.signature(getattr(dist, name).__init__).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.name != "self"]
    build, arguments, *value = SPECIAL.get(name) or scalars(getattr(dist, name), *required)
    return build, arguments, value[0].double() if value else build(**arguments).sample()


def variants(arguments, value):
    """Pairs of arguments and a value, each with one of them moved to where it may be invalid."""
    for scale in (-1.0, -0.37, 4.0):
        for name, given in arguments.items():
            if name != "total_count" or scale != -0.37:  # We let a count be continuous.
                signs = torch.ones(given.numel()).index_fill(0, torch.tensor(0), scale)
                yield arguments | {name: given * signs.view_as(given)}, value
    for shift in (-9, 9) if value.is_floating_point() and value.dim() == 0 else ():
        yield arguments, value + shift


def pyros_log_prob(build, arguments, value):
    try:
        return build(**arguments).log_prob(value).sum().item()
    except ValueError, torch.linalg.LinAlgError, AssertionError:
        return -torch.inf


@pytest.mark.usefixtures("float64")  # So that the two densities can be compared closely.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTED)
def test_every_distribution_agrees_with_its_own_validation(name):
    build, valid, valid_value = recipe(name)

    def model(arguments, value):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        # Everything depends on the latent, so nothing can be settled once and for all.
        moving = {key: given + 0 * x for key, given in arguments.items()}
        pyro.sample("y", build(**moving), obs=value + 0 * x if value.is_floating_point() else value)

    guide, loss = AutoFullCovariance(model, init_loc=[0.0], init_scale=1.0), ScoreELBO(2)
    for arguments, value in [(valid, valid_value), *variants(valid, valid_value)]:
        expected = pyros_log_prob(build, arguments, value)
        # The guide is the prior, so the ELBO is the log likelihood.
        elbo = torch.tensor(-loss.loss(model, guide, arguments, value))
        if torch.tensor(expected).isfinite():
            assert elbo.item() == pytest.approx(expected, rel=1e-6), (arguments, value)
        else:
            assert not elbo.isfinite(), (arguments, value)
