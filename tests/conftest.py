import pyro
import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def clean_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    yield
    # This comes last, as a module's fixtures are set up before a test's own.
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def float64():
    """For exact algebra, and for internals that the package only ever gives float64."""
    torch.set_default_dtype(torch.float64)
