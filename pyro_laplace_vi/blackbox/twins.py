"""What two runs at nearly the same point show: a solver's noise, or a wrong Jacobian."""

import torch
from torch import Tensor

from ..errors import SimulatorError
from ..gaussian.families import Gaussian
from ..model.joint import Joint
from ..roms.surrogate import Runs

# In sds: a gap that only a random solver jumps over, and one at which a Jacobian can be tested.
TINY_GAP, SMALL_GAP = 1e-5, 1e-3
# At this gap a solver with a loose tolerance jumps too, while a smooth one's ROM errs alike.
WIDE_GAP = 0.02
# A smooth function changes by about the gap, as a share of its spread. Noise does by far more.
MAX_STEEPNESS = 15.0
# Noise with less variance than this beside the data's, summed over the outputs, does no harm.
HARMLESS = 0.05
MAX_JACOBIAN_ERROR = 0.02


def with_twin(x: Tensor, q: Gaussian, gap: float) -> Tensor:
    """The same rows, but for the last, which is `gap` sds from the first."""
    return torch.cat([x[:-1], q.unwhiten(q.whiten(x[:1]) + gap * torch.randn_like(x[:1]))])


@torch.no_grad()
def shows_noise(joint: Joint, rows: Tensor, expected: Tensor | float, gap: float) -> bool:
    """Whether the twins' outputs differ as no smooth function's would, and by enough to matter.

    :param rows: Points with their outputs.
    :param expected: The same from a ROM, if there is one.
    """
    residuals = (rows - expected)[:, joint.layout.dim : -1]
    known = residuals[residuals.isfinite().all(1)]
    spread = (
        (known - (0 if isinstance(expected, Tensor) else known.mean(0))).square().mean(0).sqrt()
    )
    jump = (residuals[-1] - residuals[0]) / 2**0.5
    if not (jump / spread).nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt() > MAX_STEEPNESS * gap:
        return False
    # These points lie between the twins, where the outputs are sure to be possible.
    step = torch.nn.functional.pad(jump, (joint.layout.dim, 1)) / 2**0.5
    first, middle, last = joint.log_joint(torch.stack([rows[0] + k * step for k in range(3)]))
    return not 2 * (2 * middle - first - last).abs() < HARMLESS


def check_jacobians(joint: Joint, runs: Runs) -> None:
    """The change between the twins must be what the mean of their Jacobians gives."""
    for simulator, (inputs, outputs, jacobians) in zip(joint.simulators, runs):
        if jacobians is None:
            continue
        seen, step = outputs[-1] - outputs[0], inputs[-1] - inputs[0]
        given = (jacobians[0] + jacobians[-1]) @ step / 2
        # Each output is held to the change that it would have if no terms cancelled.
        sizes = (jacobians[0] * step).norm(dim=1).maximum(seen.abs()) + 1e-4 * outputs[0].abs()
        error, worst = ((seen - given).abs() / sizes).nan_to_num(0.0).max(0)
        if error > MAX_JACOBIAN_ERROR:
            raise SimulatorError(
                f"The jacobian of simulator {simulator.name!r} does not match its differences. "
                f"Between two close inputs, output {worst} changes by {seen[worst]:.4g}, where the "
                f"jacobian gives {given[worst]:.4g}. Check its signs, and that it has an array of "
                "shape output.shape + input.shape for every argument that the latents change. "
                "Or tighten the solver's tolerance. The runs are kept."
            )
