"""A label means the same group in `predict` as in the fit, however either call is written."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_laplace_vi import ModelError, load
from tests.models import fit

LEVELS = {"oak": 3.0, "ash": 1.0, "elm": 2.0}
TREE = pd.Series([*LEVELS] * 4, name="tree")
HEIGHT = TREE.map(LEVELS).to_numpy()


def heights(tree, y=None):
    with pyro.plate("tree", int(tree.max()) + 1):
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(tree)):
        pyro.sample("y", dist.Normal(level[tree], 0.05), obs=y)


def of_frame(frame, y=None):
    heights(torch.tensor(frame["tree"].astype("category").cat.codes.to_numpy(int)), y)


def of_dict(data, y=None):
    heights(data["tree"], y)


def means(result, *args, **options):
    return result.predict(*args, **options)["y"].mean(0).tolist()


@pytest.fixture(scope="module", params=[str, "category", pd.CategoricalDtype([*LEVELS])])
def result(request):
    return fit(heights, TREE.astype(request.param), HEIGHT)


@pytest.mark.parametrize(
    "form", [list, np.array, pd.Series, pd.Categorical, lambda v: pd.Series(v, dtype="category")]
)
def test_some_old_labels_and_a_new_one(result, form):
    assert means(result, form(["elm"])) == pytest.approx([2], abs=0.02)
    found = result.predict(form(["yew", "oak", "yew"]))["y"]
    assert found[:, 1].mean() == pytest.approx(3, abs=0.02)
    assert found[:, 0].std() > 4 and (found[:, 0] - found[:, 2]).std() < 0.1


def test_the_call_may_have_another_form(result):
    def reordered(scale, kind):
        heights(kind)

    assert means(result, model_kwargs={"tree": ["oak"]}) == pytest.approx([3], abs=0.02)
    assert means(result, 1.0, np.array(["elm"]), model=reordered) == pytest.approx([2], abs=0.02)
    assert means(result, "elm") == pytest.approx([2], abs=0.02)


def test_a_plate_with_the_name_of_a_column_takes_its_labels(result):
    expected = {f"level[{name}]": level for name, level in LEVELS.items()}
    assert result.summary()["mean"].to_dict() == pytest.approx(expected, abs=0.01)


def test_a_loaded_result_knows_the_labels(tmp_path):
    fit(heights, TREE, HEIGHT).save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", heights, TREE, HEIGHT)
    assert means(loaded, ["oak", "ash"]) == pytest.approx([3, 1], abs=0.02)


@pytest.mark.parametrize("old", [str, "category"])
@pytest.mark.parametrize("new", [str, "category"])
def test_the_columns_of_a_frame_or_a_dict_keep_their_codes(old, new):
    column = pd.Series(["oak"], dtype=new)  # Its code is the last, so the plate keeps its length.
    result, frame = fit(of_frame, TREE.astype(old).to_frame(), HEIGHT), column.to_frame("tree")
    assert means(result, frame) == pytest.approx([3], abs=0.02)
    assert frame["tree"].dtype == column.dtype  # The caller's frame is as it was.
    result = fit(of_dict, {"tree": TREE.astype(old)}, HEIGHT)
    assert means(result, {"tree": column}) == pytest.approx([3], abs=0.02)


@pytest.mark.parametrize(
    "code", [lambda c: c.astype("category").cat.codes, lambda c: c.factorize()[0]]
)
def test_a_model_that_codes_a_subset_in_its_own_way_is_refused(code):
    def own(frame, y=None):
        with pyro.plate("trees", frame["tree"].nunique()):
            level = pyro.sample("level", dist.Normal(0.0, 5.0))
        rows = level[torch.tensor(np.array(code(frame["tree"]), int))]
        pyro.sample("y", dist.Normal(rows, 1.0).to_event(1), obs=y)

    with pytest.raises(ModelError, match=r"'level' had shape \(3,\)"):
        fit(own, TREE.to_frame(), HEIGHT).predict(pd.DataFrame({"tree": ["elm"]}))


def test_slips_do_not_pass_for_new_groups():
    def two(tree, soil, size, y=None):
        heights(tree + 0 * soil + 0 * size.long(), y)

    soil = pd.Series(["clay", "sand"] * 6, name="soil")
    result = fit(two, TREE, soil, np.ones(12), HEIGHT)
    assert means(result, ["elm"], ["sand"], [1.0]) == pytest.approx([2], abs=0.02)
    with pytest.raises(ModelError, match="'Elm ', where the fit had 'elm'"):
        result.predict(["Elm "], ["sand"], [1.0])
    with pytest.raises(ModelError, match="'tree' is the column 'soil'"):
        result.predict(soil, TREE, np.ones(12))
    with pytest.raises(TypeError, match="model_kwargs"):
        result.predict(tree=["elm"])


def test_observed_labels_need_an_order():
    def ordinal(answer):
        shift = pyro.sample("shift", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(answer)):
            pyro.sample("y", dist.OrderedLogistic(shift, torch.tensor([-1.0, 1.0])), obs=answer)

    answers = pd.Series(["high"] * 10 + ["low", "middle"])
    for unordered in (answers, answers.astype("category")):
        with pytest.raises(ModelError, match=r"'y' observes the labels of 'answer'"):
            fit(ordinal, unordered)
    ordered = pd.Categorical(answers, ["low", "middle", "high"], ordered=True)
    assert fit(ordinal, ordered).summary()["5%"].item() > 1


def test_text_that_the_model_reads_as_text_stays_text():
    def named(names, y):
        for name, value in zip(names, y.unbind()):
            pyro.sample(
                f"y_{name}", dist.Normal(pyro.sample(name, dist.Normal(0.0, 5.0)), 0.1), obs=value
            )

    result = fit(named, np.array(["b", "a"]), np.array([2.0, 1.0]))
    found = result.predict(np.array(["b"]), np.zeros(1))
    assert found["y_b"].mean() == pytest.approx(2, abs=0.05)


def test_labels_that_cannot_be_matched_are_refused():
    result = fit(heights, TREE.astype("category").cat.codes, HEIGHT)
    with pytest.raises(ModelError, match="'tree' is a categorical column, but it matches no"):
        result.predict(pd.Series(["oak"], dtype="category"))


def test_coords_in_another_order_than_the_codes_are_refused():
    with pytest.raises(ValueError, match="not in the order of their codes"):
        fit(heights, TREE, HEIGHT, coords={"tree": TREE.unique()})


def test_a_new_label_in_a_plate_of_fixed_size_is_named():
    def fixed(tree, y=None):
        with pyro.plate("trees", 3):
            level = pyro.sample("level", dist.Normal(0.0, 5.0))
        pyro.sample("y", dist.Normal(level[tree], 1.0).to_event(1), obs=y)

    with pytest.raises(IndexError, match="new labels, such as 'yew'"):
        fit(fixed, TREE, HEIGHT).predict(["yew"])


def test_a_fault_of_the_model_is_not_blamed_on_its_labels():
    def faulty(tree, y):
        heights(tree, y)
        pyro.sample("pair", dist.Normal(torch.zeros(2)[2], 1.0))

    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        fit(faulty, TREE.astype("category"), HEIGHT)
