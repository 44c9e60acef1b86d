"""The routes from a start to an optimum: by gradients, by values, or on a simulator's ROM."""

from collections.abc import Iterator

from .. import budget
from ..approx.nested.posterior import Unsound
from ..approx.posterior import Posterior
from ..blackbox.search import Search
from ..correct.job import Allowance
from ..errors import ModelError
from ..gaussian.draws import SUMMARY_DRAWS
from ..infer.descent import Report, descend, descend_by_values
from ..infer.estimators.base import Estimator
from ..infer.estimators.multifidelity import MultifidelityEstimator
from ..infer.estimators.pathwise import PathwiseEstimator
from ..infer.estimators.quadrature import QuadratureEstimator
from ..infer.estimators.score import ScoreEstimator
from ..infer.objective import Objective, State
from ..infer.point_estimate import maximise
from ..infer.start import find_start, prior_gaussian
from ..infer.status import Status
from ..infer.step import NEWTON, QUASI_NEWTON, Optimiser, Stepper
from ..infer.stopping import (
    MANY_PARTICLES,
    MAX_PARTICLES,
    FixedDraws,
    FreshDraws,
    NoDraws,
    StoppingRule,
)
from ..model.gradient_check import wrong_gradients
from ..model.joint import Joint
from ..pyro_api.optimizer_base import NaturalOptimizer
from ..pyro_api.optimizers import NaturalGradient, NaturalQuasiNewton
from ..pyro_api.stock_step import StockStep
from ..simulators.ledger import current_ledger
from ..simulators.simulator import no_gradients
from ..tolerance import OPTIMISER_SHARE
from .inheritance import inherited_runs
from .problem import Problem


def route(problem: Problem) -> Iterator[Report]:
    """A report for each step, until one has a status."""
    if not problem.joint.layout.dim:
        current_ledger().let_evaluations_off()
        reports = maximise(problem.start, problem.joint, problem.tolerance)
        return _described(
            reports, "Its params were optimised by L-BFGS." * bool(problem.joint.params)
        )
    if problem.joint.layout.calls:
        return _with_simulators(problem)
    loss, optim = problem.settings.loss, problem.settings.optim
    if isinstance(loss, ScoreEstimator):
        return _by_values(problem, _start(problem, gradients=False), "asked")
    if (
        loss is None
        and not problem.start.marginal(problem.joint).has_gradients
        and problem.analysis.is_smooth
    ):
        return _by_marginal_values(problem)
    needs_gradients = loss is not None or isinstance(optim, NaturalQuasiNewton)
    # Gradients that looked wrong at first may be true where the posterior is.
    by_values = (
        None if problem.analysis.is_smooth or needs_gradients else _start(problem, gradients=False)
    )
    if (start := _start_by_gradients(problem, by_values)) is not None:
        return _by_gradients(problem, start)
    if needs_gradients:
        raise wrong_gradients()
    start = by_values or _start(problem, gradients=False)
    return _by_values(problem, start, "the model's gradients are missing or wrong")


def _start(problem: Problem, *, gradients: bool) -> Posterior:
    start, joint = problem.start, problem.joint
    current_ledger().limits_evaluations |= not gradients
    if problem.analysis.is_funnel:
        return start
    density = start.marginal(joint)
    gradients &= density.has_gradients
    found = find_start(density, start.gaussian, explore=problem.explore, gradients=gradients)
    return start.moved_to(found, joint)


def _start_by_gradients(problem: Problem, by_values: Posterior | None) -> Posterior | None:
    """None if the gradients are wrong near the posterior."""
    joint = problem.joint
    try:
        if not joint.has_gradients or (by_values and not by_values.is_differentiable(joint)):
            return None
        start = _start(problem, gradients=True)
        return start if start.is_differentiable(joint) else None
    except Unsound:
        raise
    except (ModelError, RuntimeError) as error:
        # A gradient that is NaN where the density is fine is just a wrong gradient. And autograd
        # may refuse a model that writes over what it needs.
        has_density = (
            joint.log_joint(problem.start.centre[None]).isfinite() and not joint.has_gaps()
        )
        if has_density or isinstance(error, RuntimeError):
            return None
        raise


def _by_gradients(problem: Problem, start: Posterior) -> Iterator[Report]:
    current_ledger().let_evaluations_off()
    loss, joint, tolerance = problem.settings.loss, problem.joint, problem.tolerance
    kind = "Pathwise VI" if isinstance(loss, Estimator | None) else f"Pyro's {type(loss).__name__}"
    method = f"{kind}, as the model has gradients."
    may_enrich, richer = loss is None, None
    for report in _described(_pathwise(problem, start), method):
        # A Gaussian that is about to be improved on needs no polishing.
        is_near = (
            report.status is Status.CONVERGED or report.remaining < OPTIMISER_SHARE * tolerance
        )
        if may_enrich and is_near:
            may_enrich, richer = False, report.posterior.enriched(joint, tolerance)
        if richer is not None:
            break
        yield report
    if richer is not None:
        yield report._replace(status=None)
        yield from _described(_pathwise(problem, richer, report.num_particles), method)


def _pathwise(problem: Problem, start: Posterior, particles: int = 0) -> Iterator[Report]:
    """One of Pyro's losses cannot tell how far is left, so an estimator of ours judges it."""
    loss, optim, q = problem.settings.loss, problem.settings.optim, start.gaussian
    plan = (density := start.marginal(problem.joint)).plan
    # Enough draws to see every direction, or more if they cost next to nothing.
    needed = 2 * (q.dim + 6) if q.affords_matrices else 0
    particles = particles or max(needed, 32, plan.affordable(plan.overhead, 1024))
    is_fixed = loss is None and isinstance(optim, NaturalQuasiNewton | None)
    estimator = (
        loss if isinstance(loss, Estimator) else PathwiseEstimator(particles, resample=not is_fixed)
    )
    saves_draws = is_fixed and plan.is_costly
    rule: StoppingRule
    if saves_draws and density.linear_predictors is not None:
        # Seven nodes integrate an exponential to 1%, up to an sd of 2.
        rule = NoDraws(QuadratureEstimator(7), problem.tolerance)
    elif estimator.resample:
        rule = FreshDraws(estimator, problem.tolerance)
    else:
        # The draws that test the answer also refine it, so a cheap model gets more of them.
        count = plan.affordable(budget.STEP_WORK + plan.overhead, 2 ** min(8 + q.dim, 11))
        rule = FixedDraws(estimator, problem.tolerance, count)
        if is_fixed and problem.has_chains:  # A guide that needs more is far from the posterior.
            rule.most_particles = max(count, particles, MANY_PARTICLES)
        if saves_draws and plan.pilot_size < particles:
            yield from _if_already_there(start, problem.joint, plan.pilot_size, rule.bound)
    optimiser = _optimiser(problem, start, NEWTON if estimator.resample else QUASI_NEWTON)
    yield from descend(start, problem.joint, rule, optimiser, problem.start.gaussian)


def _if_already_there(start: Posterior, joint: Joint, count: int, bound: float) -> Iterator[Report]:
    """On large data the start is often the answer, which a few draws can show."""
    density = start.marginal(joint)
    objective = Objective(density, PathwiseEstimator(count, resample=False))
    estimate = objective.begin_step(State(start.family, density.param_values()))[1].estimate
    if (remaining := estimate.step_size(estimate.gradient)) < bound:
        yield Report(
            start, estimate.elbo, estimate.elbo_se, 0.0, remaining, count, Status.CONVERGED
        )


def _by_marginal_values(problem: Problem) -> Iterator[Report]:
    """The model has gradients, but with a field integrated out, the globals' density has none."""
    current_ledger().let_evaluations_off()
    start, joint, origin = _start(problem, gradients=True), problem.joint, problem.start.gaussian
    start.is_differentiable(joint)
    start = start.enriched(joint, problem.tolerance) or start
    plan = start.marginal(joint).plan
    particles = max(plan.affordable(plan.overhead, 256), (origin.dim + 2) ** 2 // 2, 16)
    rule = FreshDraws(ScoreEstimator(particles, sampling="sobol"), problem.tolerance)
    has_weights = problem.corrects and Allowance().batches(plan, SUMMARY_DRAWS) > 1
    rule.most_particles = particles if has_weights else MANY_PARTICLES
    reports = descend(start, joint, rule, _optimiser(problem, start, NEWTON), origin)
    return _described(reports, "Score-function VI on the globals, with the field integrated out.")


def _by_values(
    problem: Problem, start: Posterior, cause: str, particles: int = 0
) -> Iterator[Report]:
    """Each draw is paid for, so a loss of the user's keeps the batch that it was given."""
    loss, origin = problem.settings.loss, problem.start.gaussian
    estimator = loss or ScoreEstimator(particles or max(32, 4 * origin.dim))
    optimiser = _optimiser(problem, start, NEWTON)
    most = MANY_PARTICLES // 4 if loss is None and problem.corrects else MAX_PARTICLES
    reports = descend_by_values(
        start,
        problem.joint,
        estimator,
        optimiser,
        problem.tolerance,
        origin,
        may_grow=loss is None,
        most_particles=most,
    )
    kind = "Multifidelity" if isinstance(loss, MultifidelityEstimator) else "Score-function"
    return _described(reports, f"{kind} VI, as {cause}.")


def _with_simulators(problem: Problem) -> Iterator[Report]:
    loss, start, joint = problem.settings.loss, problem.start, problem.joint
    if loss is None and problem.settings.optim is None:
        search = Search(
            start,
            joint,
            problem.tolerance,
            explore=problem.explore,
            resumes=problem.resumes,
            inherited=inherited_runs(problem),
        )
        method = "Pathwise VI on a ROM that real runs confirm, as the model calls a Simulator."
        return _described(search.steps(), method)
    if not isinstance(loss, ScoreEstimator | None):
        raise no_gradients(joint.simulators[0].name)
    if problem.explore and not problem.resumes:
        start = start.moved_to(prior_gaussian(joint, start.gaussian)[0].scaled(0.1), joint)
    return _by_values(problem, start, "the model calls a Simulator and parts were given", 16)


def _optimiser(problem: Problem, start: Posterior, default: Optimiser) -> Stepper:
    """Any of Pyro's parts needs the guide's params between it and the rest."""
    loss, optim, guide = problem.settings.loss, problem.settings.optim, problem.analysis.guide
    stock_loss = None if isinstance(loss, Estimator) else loss
    if stock_loss is None and isinstance(optim, NaturalOptimizer | None):
        return default if optim is None else optim.initial
    guide.write(start)
    return StockStep(guide, problem.joint.program, stock_loss, optim or NaturalGradient())


def _described(reports: Iterator[Report], method: str) -> Iterator[Report]:
    return (report._replace(method=f"{method} {report.method}".strip()) for report in reports)
