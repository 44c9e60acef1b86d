"""Plain `fit` on solvers that are curved, noisy, reused, many or differentiated."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_laplace_vi
from benchmarks.problems import awkward_solvers as awkward
from benchmarks.problems import black_box
from benchmarks.rounds import counted_rounds
from benchmarks.scores import Moments, draw_errors
from pyro_laplace_vi import ModelError, PoorFitWarning, Simulator, SimulatorError, load
from tests.defaults import linear
from tests.fitting.test_checkpoint import contents
from tests.models import fit

pytestmark = pytest.mark.usefixtures("float64")


def error(result, truth, count=4000):
    return max(draw_errors(result.sample(count), truth))


@pytest.mark.parametrize("problem, most", [(awkward.curve(), 100), (awkward.two_modes(), 150)])
def test_a_posterior_that_is_not_gaussian_gets_its_shape(problem, most, tmp_path):
    result = fit(problem.model(solve := Simulator(problem.solver)))
    assert error(result, problem.truth()) < 0.12 and result.num_runs == solve.num_runs <= most
    result.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", problem.model(solve))
    assert error(loaded, problem.truth(), 12_000) < 0.12 and result.num_runs == solve.num_runs
    with pytest.warns(PoorFitWarning):
        alone = fit(problem.model(Simulator(problem.solver)), correct=False)
    assert error(alone, problem.truth()) > 0.5


def test_a_shape_that_runs_could_not_confirm_is_reported():
    problem = awkward.curve()
    needed = fit(problem.model(Simulator(problem.solver))).history[-1].num_runs
    with pytest.warns(PoorFitWarning, match="max_runs"):
        assert fit(problem.model(Simulator(problem.solver)), max_runs=needed).num_runs == needed


@pytest.mark.parametrize("noise, readings", [(0.5, 12), (1.0, 12), (1.0, 100)])
def test_a_solvers_noise_is_measured_and_widens_the_posterior(noise, readings, tmp_path):
    problem = awkward.decay(noise, readings=readings)
    result = fit(problem.model(solve := Simulator(problem.solver)))
    assert error(result, problem.truth()) < 0.25 and result.num_runs <= 400 + 2 * readings
    result.save(tmp_path / "fit")
    for own in (result, load(tmp_path / "fit", problem.model(solve))):
        assert own.solver_noise[0].mean().item() == pytest.approx(0.05 * noise, rel=0.1)
    assert "noisy" in result.reason
    with pytest.raises(ValueError, match="noisy"):
        result.diagnose(num_runs=50)
    assert fit(problem.model(solve), seed=1).num_runs < result.num_runs / 3


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_rate_under_counts_gives_the_negative_binomials_posterior(seed):
    times, rng, shape = np.linspace(-1, 1, 15), np.random.default_rng(seed), 80.0
    y, seen = torch.as_tensor(rng.poisson(np.exp(3 + 0.3 * times))).double(), []

    def solver(x):
        seen.append(np.abs(x - [3, 0]).max())
        return np.exp(x[0] + x[1] * times) * rng.gamma(shape, 1 / shape, len(times))

    def model(solve):
        x = pyro.sample("x", dist.Normal(torch.tensor([3.0, 0.0]), 0.5).to_event(1))
        pyro.sample("y", dist.Poisson(solve(x)).to_event(1), obs=y)

    grid = torch.cartesian_prod(torch.linspace(2.5, 3.5, 101), torch.linspace(-0.5, 1, 101))
    logits = grid[:, :1] + grid[:, 1:] * torch.as_tensor(times) - np.log(shape)
    values = dist.NegativeBinomial(shape, logits=logits).log_prob(y).sum(1)
    weights = (values - 2 * (grid - torch.tensor([3, 0])).square().sum(1)).softmax(0)
    truth = Moments((mean := weights @ grid).numpy(), (weights @ (grid - mean) ** 2).sqrt().numpy())
    assert error(fit(model, Simulator(solver), seed=seed), {"x": truth}) < 0.25 and max(seen) < 4


def test_many_noisy_outputs_that_autograd_cannot_follow_are_refused():
    solve = Simulator((problem := awkward.decay(1.0, readings=100)).solver)
    with pytest.raises(ModelError, match="Keep them as tensors"):
        fit(problem.model(lambda theta: solve(theta).detach()))


def test_a_loose_tolerance_counts_as_noise_and_rounding_does_not():
    problem = awkward.decay(0.0)

    def jumpy(theta):
        rng = np.random.default_rng(abs(hash(tuple((3000 * theta).round()))))
        return problem.solver(theta) + 0.05 * rng.standard_normal(12)

    assert error(fit(problem.model(Simulator(jumpy))), awkward.decay(1.0).truth()) < 0.25
    rounded = fit(problem.model(Simulator(lambda theta: problem.solver(theta).round(4))))
    assert rounded.solver_noise is None and rounded.num_runs < 60


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("data_sd, seed", [(0.06, 0), (0.05, 1)])
def test_a_new_fit_learns_from_the_runs_of_the_last(tmp_path, in_folder, data_sd, seed):
    first, second = awkward.decay(0.0), awkward.decay(0.0, data_sd)
    options, solve = {"checkpoint": tmp_path} if in_folder else {}, Simulator(first.solver)
    earlier, before = fit(first.model(solve), **options), contents(tmp_path)

    def again(problem, seed):
        own = Simulator(first.solver) if in_folder else solve
        paid, result = own.num_runs, fit(problem.model(own), seed=seed, **options)
        return result, own.num_runs - paid

    result, paid = again(second, seed)
    assert error(result, second.truth()) < 0.1 and paid == result.num_runs <= earlier.num_runs / 3
    assert before.items() <= contents(tmp_path).items()
    for problem, own_seed, known in [(first, 0, earlier), (second, seed, result)]:
        repeat, paid = again(problem, own_seed)
        assert paid == 1 and repeat.summary().equals(known.summary())


def test_runs_are_read_out_and_handed_in():
    problem = awkward.decay(0.0)
    first = fit(problem.model(source := Simulator(problem.solver)))
    inputs, outputs = source.get_runs()
    assert outputs.tolist() == [problem.solver(row).tolist() for row in inputs]
    assert len(inputs) == first.num_runs
    (solve := Simulator(problem.solver)).add_runs(inputs.tolist(), outputs.round(5))
    result = fit(problem.model(solve), seed=1)
    assert error(result, problem.truth()) < 0.1 and result.num_runs <= first.num_runs / 3

    (solve := Simulator(problem.solver)).add_runs(inputs[:, ::-1], outputs)
    with pytest.warns(RuntimeWarning, match="add_runs"):
        assert error(fit(problem.model(solve)), problem.truth()) < 0.1
    with pytest.raises(ValueError, match="one entry for each run"):
        solve.add_runs(inputs, outputs[1:])


def test_runs_of_several_arguments_and_named_outputs_keep_their_form():
    solve = Simulator(lambda x, n: {"u": n * x, "total": x.sum()})
    inputs = np.arange(6.0).reshape(3, 2), np.array([1, 2, 3])
    solve.add_runs(inputs, {"u": inputs[0] * inputs[1][:, None], "total": inputs[0].sum(1)})
    (x, n), outputs = solve.get_runs()
    assert n.dtype == np.int64 and outputs["u"].tolist() == (x * n[:, None]).tolist()


def test_independent_solvers_run_at_once_with_the_same_answer():
    is_set_up, meeting = threading.Event(), threading.Barrier(2, timeout=20)

    def half(rows, waits):
        def solver(theta):
            if waits and is_set_up.is_set():
                meeting.wait()
            return linear.solver(theta)[rows]

        return solver

    def fitted(pools):
        parts = [Simulator(half(rows, pool), executor=pool) for rows, pool in zip(halves, pools)]
        return fit(
            linear.model,
            lambda theta: torch.cat([part(theta) for part in parts]),
            callback=lambda _: is_set_up.set(),
        )

    halves = slice(2), slice(2, 4)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        linear.assert_exact(result := fitted([first, second]))
    assert not meeting.broken and result.summary().equals(fitted([None, None]).summary())


def test_six_experiments_take_as_few_rounds_as_one():
    problem = awkward.experiments()
    with counted_rounds() as rounds:
        result = fit(problem.model(Simulator(problem.solver)))
    assert error(result, problem.truth()) < 0.1 and len(rounds) <= 8


def test_a_call_that_feeds_another_only_past_a_threshold_gets_true_inputs():
    first, second = Simulator(lambda x: x), Simulator(lambda x: 2 * x)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        u = pyro.deterministic("u", second((first(x) - 1).clamp(min=0)))
        pyro.sample("y", dist.Normal(x + u / 10, 0.1), obs=torch.tensor(2.0))

    draws = fit(model).sample(20, sites=["x", "u"])
    assert draws["u"].tolist() == pytest.approx((2 * draws["x"] - 2).tolist())


def test_subjects_share_a_rom():
    """Each subject's dose and two latents enter linearly, so the posterior is known."""
    doses, y = torch.linspace(0, 1, 12), torch.as_tensor(linear.Y)
    solve = Simulator(lambda theta, dose: linear.solver(theta + dose))

    def model():
        with pyro.plate("subjects", len(doses)):
            theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            means = torch.stack([solve(own, dose) for own, dose in zip(theta, doses)])
            pyro.sample("y", dist.Normal(means, 0.1).to_event(1), obs=y.expand(len(doses), -1))

    means = (linear.Y @ linear.MATRIX * 100 - 300 * doses[:, None].numpy()) / 301
    assert error(fit(model), {"theta": Moments(means, np.full((12, 2), 301**-0.5))}) < 0.1
    assert solve.num_runs <= 12 * len(doses) + 1


def test_a_wide_batch_takes_fewer_rounds():
    problem, counts = black_box.darcy(), []
    for size in (None, 64):
        with counted_rounds() as rounds:
            result = fit(problem.model(Simulator(problem.solver, batch_size=size)))
        counts.append(len(rounds))
        assert error(result, awkward.darcy_truth(10), 2000) < 0.2
    assert counts[1] <= 5 < counts[0] / 1.5 and max(rounds) == 64


def test_a_jacobian_saves_runs_and_is_counted_and_stored(tmp_path):
    problem, calls = black_box.darcy(), []

    def simulator():
        return Simulator(
            lambda theta: calls.append(0) or problem.solver(theta),
            jacobian=lambda theta: calls.append(1) or black_box.pressure_jacobian(theta),
            version="1",
        )

    result = fit(problem.model(solve := simulator()), checkpoint=tmp_path)
    assert error(result, awkward.darcy_truth(10), 2000) < 0.2
    assert len(calls) == solve.num_runs == result.num_runs < 90 and 0 < sum(calls) < len(calls) / 2
    fit(problem.model(simulator()), checkpoint=tmp_path)
    assert len(calls) == result.num_runs
    with warnings.catch_warnings(action="ignore"):
        assert fit(problem.model(simulator()), max_runs=22).num_runs in (21, 22)


@pytest.mark.parametrize(
    "jacobian, message",
    [
        (lambda theta: linear.MATRIX * [1, -1], "does not match its differences"),
        (lambda theta: linear.MATRIX.T, r"output.shape \+ input.shape"),
    ],
)
def test_a_wrong_jacobian_is_refused(jacobian, message):
    with pytest.raises(SimulatorError, match=message):
        fit(linear.model, Simulator(linear.solver, jacobian=jacobian))


def test_a_jacobian_may_have_a_part_for_each_argument():
    solve = Simulator(
        lambda a, b, scale: scale * linear.solver(np.array([a, b])),
        jacobian=lambda a, b, scale: tuple(scale * linear.MATRIX.T),
    )
    linear.assert_exact(fit(linear.model, lambda theta: solve(*theta, 2)), factor=2)


def test_the_progress_bar_shows_the_runs(capsys, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", iter(range(10**6)).__next__)
    pyro_laplace_vi.fit(linear.model, Simulator(linear.solver), seed=0)
    assert "runs=9, failed=0, remaining=" in capsys.readouterr().err
