"""Write api.md from the docstrings. Run it as `python docs/make_api.py`."""

import ast
import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import pyro_laplace_vi as package

PAGE = Path(__file__).with_name("api.md")
GUIDE_METHODS = "median quantiles get_posterior gaussian"
# Each section's page in the manual, and its names with the members that are public.
SECTIONS = {
    ("Fitting", "results.md"): {"fit": "", "load": ""},
    ("Results", "results.md"): {
        "Result": (
            "converged status message reason diagnosis history posterior guide params num_runs "
            "num_crashes num_failures solver_noise sample predict summary plot to_arviz diagnose "
            "save"
        ),
        "Diagnosis": (
            "converged adequate verdict pareto_k ess num_draws elbo elbo_se log_evidence "
            "log_evidence_se figures"
        ),
        "Step": "step elbo elbo_se step_size remaining num_particles num_runs loc sd scale_tril",
        "Status": "",
    },
    ("Guides", "guides.md"): {
        "AutoFullCovariance": GUIDE_METHODS,
        "AutoMeanField": "",
        "AutoLaplaceFamily": "curvature curvature_by_site",
        "AutoNestedLaplace": "local_sites",
        "diagonal_dominance": "",
    },
    ("Losses", "svi.md"): dict.fromkeys(["PathwiseELBO", "ScoreELBO", "MultifidelityELBO"], ""),
    ("Optimisers", "svi.md"): dict.fromkeys(
        ["NaturalGradient", "NaturalAdam", "NaturalNewton", "NaturalQuasiNewton"], ""
    ),
    ("Simulators", "simulators.md"): {"Simulator": "num_runs last_error add_runs get_runs"},
    ("Errors and warnings", "results.md"): dict.fromkeys(
        ["ModelError", "SimulatorError", "CheckpointError", "ConvergenceWarning", "PoorFitWarning"],
        "",
    ),
}
# Users read these, and do not make them.
NOT_CONSTRUCTED = (package.Result, package.Diagnosis, package.Step, package.Status, Exception)
INTRODUCTION = """# API reference

Everything is imported from `pyro_laplace_vi`. `python docs/make_api.py` writes this page from the
docstrings."""


def page() -> str:
    blocks = [INTRODUCTION]
    for (title, manual), names in SECTIONS.items():
        blocks.append(f"## {title}\n\nSee also [{manual}]({manual}).")
        for name, members in names.items():
            blocks += [f"### {name}", *_described(name, getattr(package, name))]
            blocks += _members(getattr(package, name), members.split())
    return "\n\n".join(blocks) + "\n"


def _described(name: str, thing: Any) -> Iterator[str]:
    text = _parsed(thing)[0]
    if inspect.isclass(thing) and issubclass(thing, NOT_CONSTRUCTED):
        yield text
        return
    signature = inspect.signature(thing, annotation_format=Format.STRING)
    # `fit` takes other keywords only to explain why they are wrong.
    own = [p for p in signature.parameters.values() if p.name != "self" and p.annotation != "Never"]
    listed = ", ".join(_written(own))
    call = textwrap.fill(f"{name}({listed})", 100, subsequent_indent="    ")
    yield f"```text\n{call}\n```\n\n{text}"
    meanings = _meanings(thing)
    if own:
        yield _table("Argument", {p.name: meanings[p.name] for p in own})


def _written(parameters: list[inspect.Parameter]) -> Iterator[str]:
    has_star = False
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            yield "*"
        has_star |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
        bare = parameter.replace(annotation=parameter.empty, default=parameter.empty)
        yield str(bare) if parameter.default is parameter.empty else f"{bare}={default}"


def _members(owner: type, names: list[str]) -> Iterator[str]:
    methods = [name for name in names if inspect.isfunction(getattr(owner, name, None))]
    if attributes := [name for name in names if name not in methods]:
        yield _table("Attribute", {name: _attribute_text(owner, name) for name in attributes})
    for name in methods:
        yield f"#### {owner.__name__}.{name}"
        yield from _described(name, getattr(owner, name))


def _attribute_text(owner: type, name: str) -> str:
    """A property's docstring, or the string that follows an attribute's definition."""
    if isinstance(member := getattr(owner, name, None), property):
        return _parsed(member)[0]
    for node in ast.walk(ast.parse(inspect.getsource(owner))):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for first, second in pairwise(body):
            is_it = re.match(rf"(self\.)?{name}( =|:)", ast.unparse(first))
            if is_it and isinstance(getattr(second, "value", None), ast.Constant):
                return second.value.value
    raise LookupError(f"{owner.__name__}.{name} has no docstring.")


def _parsed(thing: Any) -> tuple[str, dict[str, str]]:
    text, *parameters = re.split(r"^:param ", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    pairs = (parameter.split(":", 1) for parameter in parameters)
    return text.strip(), {name: meaning for names, meaning in pairs for name in names.split(", ")}


def _meanings(thing: Any) -> dict[str, str]:
    """A class's arguments may be described by any class that it inherits them from."""
    classes = reversed(thing.__mro__) if inspect.isclass(thing) else ()
    sources = [part for own in classes for part in (own, own.__init__)] or [thing]
    return {name: text for source in sources for name, text in _parsed(source)[1].items()}


def _table(heading: str, rows: dict[str, str]) -> str:
    """Neighbours that have one meaning share a row."""
    lines = (
        f"| {', '.join(f'`{name}`' for name in names)} | {' '.join(text.split())} |"
        for text, names in groupby(rows, rows.__getitem__)
    )
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


if __name__ == "__main__":
    PAGE.write_text(page())
