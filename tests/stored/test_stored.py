"""What an earlier release wrote still opens, and means the same."""

import shutil

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

from pyro_laplace_vi import AutoFullCovariance, AutoMeanField, CheckpointError, Simulator, load
from pyro_laplace_vi.storage import archive
from tests.models import fit, poor_fit
from tests.stored.fits import (
    FOLDER,
    GUIDES,
    MASKED_COUNTS,
    bounded,
    counts,
    decay,
    held_out,
    misread,
    noisy_decay,
    readings,
    two_modes,
    walk,
)

pytestmark = pytest.mark.parametrize("version", range(1, archive.VERSION + 1))


def assert_same_posterior(stored, fresh):
    assert stored.converged and len(stored.history) > 1
    old, new = stored.sample(4000), fresh.sample(4000)
    assert old.keys() == new.keys()
    for site, draws in new.items():
        standardised = (old[site] - draws.mean(0)) / draws.std(0)
        assert standardised.mean(0).abs().max() < 0.15
        assert_close(old[site].std(0), draws.std(0), rtol=0.15, atol=0)


def logging_simulator(inputs):
    def solver(theta):
        inputs.append(tuple(theta))
        return decay(theta)

    return Simulator(solver, version="1")


@pytest.mark.parametrize(
    "guide", [pytest.param(g, marks=poor_fit if g is AutoMeanField else ()) for g in GUIDES]
)
def test_a_stored_result_opens(version, guide):
    stored = load(FOLDER / f"v{version}" / f"{guide.__name__}.npz", counts)
    assert type(stored.guide) is guide
    assert_same_posterior(stored, fit(counts, guide=guide(counts), correct=version >= 3))


def test_a_stored_model_with_a_field_opens_with_the_locals_that_it_had(version):
    stored = load(FOLDER / f"v{version}" / "walk.npz", walk)
    assert stored.guide.local_sites == (["log_rate"] if version >= 3 else [])
    assert_same_posterior(stored, fit(walk, guide=AutoFullCovariance(walk), correct=version >= 3))


def test_a_stored_simulator_result_opens_without_a_run(version):
    inputs = []
    stored = load(FOLDER / f"v{version}" / "simulator.npz", readings, logging_simulator(inputs))
    assert stored.diagnose().adequate and stored.num_runs > 0
    assert_same_posterior(stored, fit(readings, Simulator(decay)))
    assert not inputs


def test_stored_modes_labels_and_noise_open(version):
    if version < 4:
        pytest.skip("These were not yet stored.")
    modes = load(FOLDER / f"v{version}" / "modes.npz", two_modes, Simulator(np.square))
    assert list(modes.summary().index) == ["x[a]"]
    assert (modes.sample(20_000)["x"] > 0).double().mean().item() == pytest.approx(0.5, abs=0.03)
    noisy = load(FOLDER / f"v{version}" / "noisy.npz", readings, Simulator(noisy_decay))
    assert noisy.solver_noise[0].tolist() == pytest.approx([0.03] * 4, rel=0.2)


def test_a_stored_checkpoint_resumes_and_repeats_no_run(version, tmp_path):
    folder = shutil.copytree(FOLDER / f"v{version}" / "checkpoint", tmp_path / "checkpoint")
    paid_for = {tuple(archive.read(file)[0].tolist()) for file in folder.glob("runs/*.npz")}
    inputs = []
    resumed = fit(readings, logging_simulator(inputs), checkpoint=folder)
    assert len(inputs) < len(paid_for) and paid_for.isdisjoint(inputs)
    assert_same_posterior(resumed, fit(readings, Simulator(decay)))


def test_a_stored_result_with_a_transformed_prior_opens_and_can_be_saved_again(version, tmp_path):
    load(FOLDER / f"v{version}" / "bounded.npz", bounded, Simulator(decay)).save(tmp_path / "fit")
    stored = load(tmp_path / "fit", bounded, Simulator(decay))
    assert_same_posterior(stored, fit(bounded, Simulator(decay)))


def test_a_stored_checkpoint_with_no_version_serves_the_same_solver_only(version, tmp_path):
    folder = shutil.copytree(FOLDER / f"v{version}" / "bounded", tmp_path / "bounded")
    paid_for = len(list(folder.glob("runs/*.npz")))
    with pytest.raises(CheckpointError, match="has changed"):
        fit(bounded, Simulator(lambda theta: 1.01 * decay(theta)), checkpoint=folder)
    resumed = fit(bounded, solve := Simulator(decay), checkpoint=folder)
    assert resumed.num_runs == paid_for + solve.num_runs
    assert_same_posterior(resumed, fit(bounded, Simulator(decay)))


def test_a_stored_result_opens_as_it_was_even_if_its_data_were_misread(version):
    stored = load(FOLDER / f"v{version}" / "held_out.npz", held_out, MASKED_COUNTS)
    rows = MASKED_COUNTS.data if version == 1 else MASKED_COUNTS[:4].compressed()
    assert stored.summary()["mean"]["level"] == pytest.approx(rows.mean(), abs=0.02)


def test_a_stored_result_opens_as_it_was_even_if_its_density_was_wrong(version):
    path = FOLDER / f"v{version}" / "misread.npz"
    means = load(path, misread, MASKED_COUNTS).summary()["mean"]
    # The hidden 9 pulled the level up, and the impossible part drew the weights towards itself.
    centred = MASKED_COUNTS - MASKED_COUNTS.mean()
    rows = centred.data if version == 1 else centred.compressed()
    assert means["level"] == pytest.approx(rows.mean(), abs=0.02)
    assert (means["tilt"] > 0) == (version == 1)
    with pytest.raises(CheckpointError, match="another fit"):
        load(path, misread, 2 * MASKED_COUNTS)


def test_a_stored_model_that_enumeration_got_wrong_opens(version):
    if version > 1:
        pytest.skip("Such a model is now refused, so it cannot be stored.")

    y = torch.tensor(2.6)

    def miscounted():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("coins", 9):
            flag = pyro.sample("flag", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(mean + flag.sum(), 1.0), obs=y)

    stored = load(FOLDER / "v1" / "miscounted.npz", miscounted)
    # The sum was over the two values of a flag, and so always 1.
    assert stored.summary()["mean"].item() == pytest.approx((2.6 - 1) / 2, abs=0.01)
