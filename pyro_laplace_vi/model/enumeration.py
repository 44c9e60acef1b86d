"""Discrete latents: summed out of the density, and sampled given the continuous ones.

Pyro allocates the dimensions and orders the plates. Its own contractions cannot be vmapped, so the
sums are done here.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from pyro.ops import packed
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.rings import LogRing
from pyro.poutine import Trace
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor

from ..errors import ModelError
from ..private_api import (
    dimension_symbols,
    enumeration_symbol,
    is_deterministic,
    symbols_of,
    with_symbols,
)


class Enumerate(EnumMessenger):
    """Enumerates the named sites in parallel, whether or not the model has marked them."""

    def __init__(self, names: Collection[str], first_available_dim: int) -> None:
        super().__init__(first_available_dim)
        self.names = names

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["name"] in self.names:
            msg["infer"] = {**msg["infer"], "enumerate": "parallel"}
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        # Pyro reads the shape through `.data`, which vmap forbids.
        shape = torch.as_tensor(msg["value"]).shape
        super()._pyro_post_sample({**msg, "value": torch.empty(shape, device="meta")})


class Elimination(LogRing):
    """Variable elimination over one run's sites, keeping the tables for backward sampling."""

    def __init__(self, sites: Mapping[str, Any], log_probs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tables: list[tuple[str, Tensor]] = []
        self.log_probs = log_probs
        self.trace = Trace()
        self.trace.nodes.update(sites)
        self.trace.symbolize_dims()
        self.symbols = {
            name: symbol for name, msg in sites.items() if (symbol := enumeration_symbol(msg))
        }
        factors: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
        scales, total = {}, torch.zeros((), dtype=torch.float64)
        for name, msg in sites.items():
            if is_deterministic(msg):
                continue
            factor = self._pack(name, log_probs[name])
            if factor is None:
                total = total + (log_probs[name] * msg["scale"]).sum()
                continue
            frames = [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
            plates = frozenset(self.trace.plate_to_symbol[frame.name] for frame in frames)
            factors.setdefault(plates, []).append(factor)
            scales[name] = msg["scale"]
        marginals = contract_tensor_tree(factors, set(self.symbols.values()), ring=self)
        summed = sum(term.sum() for terms in marginals.values() for term in terms)
        self.log_density = total + _common_scale(scales) * summed

    def sumproduct(self, terms: Iterable[Any], dims: set[str]) -> Tensor:
        terms = list(terms)
        # Latest first: leaves before roots, which keeps chains and trees small.
        for dim in sorted(dims, reverse=True):
            table = _add([term for term in terms if dim in symbols_of(term)])
            terms = [term for term in terms if dim not in symbols_of(term)]
            self.tables.append((dim, table))
            terms.append(_reduce(torch.logsumexp, table, dim))
        return _add(terms)

    def sample(self) -> dict[str, Tensor]:
        """One joint draw of the enumerated sites from their posterior."""
        return self.values_at(self.sample_states())

    def sample_states(self) -> dict[str, Tensor]:
        """The same, as an index along each enumerated dimension."""
        chosen: dict[str, Tensor] = {}
        for dim, table in reversed(self.tables):
            table = _in_states(table, chosen)
            gumbel = table - (-torch.rand_like(table).log()).log()
            chosen[dim] = _reduce(torch.argmax, with_symbols(gumbel, symbols_of(table)), dim)
        return chosen

    def values_at(self, states: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._value(name, states.get(dim)) for name, dim in self.symbols.items()}

    def log_prob_at(self, name: str, states: Mapping[str, Tensor]) -> Tensor:
        """One site's total log probability in those states, as its table has it."""
        if (table := self._pack(name, self.log_probs[name])) is None:
            return self.log_probs[name].sum()
        return _in_states(table, states).sum()

    def _value(self, name: str, index: Tensor | None) -> Tensor:
        fn = self.trace.nodes[name]["fn"]
        support = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
        if index is None:
            return support[0]
        return support[packed.unpack(index, self.trace.symbol_to_dim)]

    def _pack(self, name: str, log_prob: Tensor) -> Tensor | None:
        """The log probabilities with named dimensions, or None if none is enumerated."""
        symbols = dimension_symbols(self.trace.nodes[name])
        dims = [dim for dim in range(-log_prob.dim(), 0) if log_prob.shape[dim] > 1]
        if not any(symbols.get(dim) in self.symbols.values() for dim in dims):
            return None
        if not all(dim in symbols for dim in dims):
            raise ModelError(
                f"Site {name!r} depends on an enumerated site and has a batch dimension outside "
                "any plate. Put it in a pyro.plate, or use .to_event()."
            )
        return packed.pack(log_prob.clone(), symbols)


def _in_states(table: Tensor, states: Mapping[str, Tensor]) -> Tensor:
    for dim in sorted(states.keys() & set(symbols_of(table))):
        table = packed.gather(table, states[dim], dim)
    return table


def _add(terms: list[Any]) -> Tensor:
    aligned = packed.broadcast_all(*terms)
    return with_symbols(sum(aligned[1:], aligned[0]), symbols_of(aligned[0]))


def _reduce(reduction: Any, table: Any, dim: str) -> Tensor:
    symbols = symbols_of(table)
    return with_symbols(reduction(table, symbols.index(dim)), symbols.replace(dim, ""))


def _common_scale(scales: Mapping[str, Any]) -> float:
    scalars = all(torch.as_tensor(scale).numel() == 1 for scale in scales.values())
    if not scalars or len({float(scale) for scale in scales.values()}) > 1:
        raise ModelError(
            f"Sites {sorted(scales)} are tied by enumeration but scaled differently. Give them one "
            "scalar poutine.scale, and subsample all of them or none."
        )
    return float(next(iter(scales.values()), 1.0))
