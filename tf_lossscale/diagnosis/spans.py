"""The layers that have to be float32 together, to mend a fault.

A value that float16 cannot hold needs float32 in every op that reads it, until it fits again. Under
Keras that takes two more kinds of layer:

- Each that the value enters, since a layer casts its input even if it only hands that on.
- Each whose type one of those ops ties to another's. In `x + self.dropout(y)`, nothing casts the
  dropout's result, so that layer and its parent have to agree.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import tensorflow as tf

from tf_lossscale.diagnosis.faults import Fault
from tf_lossscale.diagnosis.frames import Frame, Site
from tf_lossscale.diagnosis.interpreter import PASS_ON
from tf_lossscale.graph_rewrite.view.graph import Value
from tf_lossscale.precision.dtypes import HALVES

_Key = TypeVar("_Key")


class Spans:
    """The spans of some faults, each of which is given with the faults that follow from it."""

    def __init__(self, effects: Mapping[Fault, Sequence[Fault]]) -> None:
        self._ties_in = functools.cache(_Ties)
        self._layers_of = functools.cache(self._layers)
        self._effects = effects
        # Values that flow together, as into a residual stream, are mended only together.
        self._groups = {cause: [cause] for cause in effects}
        holders: dict[Site, Fault] = {}
        for cause in (cause for cause in effects if cause.kind == "overflow"):
            for site in (site for site, holds in cause.span.items() if holds):
                _unite(self._groups, [holders.setdefault(site, cause), cause])

    def of(self, cause: Fault) -> tuple[tuple[str, ...], Site]:
        """The layers, the fault's own first, and the last op that has to be float32."""
        assert cause.site is not None
        first = cause.site.forward
        faults = [one for c in self._groups[cause] for one in (c, *self._effects[c])]
        faults = [fault for fault in faults if fault is cause or not fault.made_of]
        layers = [first.layer, *(layer for fault in faults for layer in self._layers_of(fault))]
        sites = [site for fault in faults for site in fault.span if _is_narrow_forward(site)]
        last = max(sites, key=lambda site: site.position, default=first)
        return tuple(filter(None, dict.fromkeys(layers))), last

    def _layers(self, fault: Fault) -> list[str]:
        assert fault.site is not None
        first = fault.site.forward
        found = self._ties_in(first.frame).needed_by(first)
        for site, holds in fault.span.items():
            if _is_narrow_forward(site):
                ties = self._ties_in(site.frame)
                found += ties.needed_by(site)
                for value in _passed_on(site.node.outputs) if holds else ():
                    found += ties.with_all(site.frame.layers_entered(value))
        return list(dict.fromkeys(found))


def _unite(groups: dict[_Key, list[_Key]], keys: Sequence[_Key]) -> None:
    """Makes one group of the groups of these keys."""
    for key in keys[1:]:
        ours, other = groups[keys[0]], groups[key]
        if other is not ours:
            ours += other
            groups.update(dict.fromkeys(other, ours))


def _is_narrow_forward(site: Site) -> bool:
    only_widens = site.node.type == "Cast" and site.node.outputs[0].dtype not in HALVES
    # A gradient has loops and branches store their values, by ops that are in no layer.
    only_stores = any(value.dtype == tf.variant for value in site.node.outputs)
    return site.kernel.has_half and not (only_widens or only_stores) and site.forward is site


def _passed_on(values: Iterable[Value]) -> list[Value]:
    found = list(values)
    for value in found:
        found += [node.outputs[slot] for node, slot in value.consumers if node.type in PASS_ON]
    return found


def _is_within(inner: str, outer: str) -> bool:
    return f"{inner}/".startswith(f"{outer}/")


class _Ties:
    """The sets of Keras layers in one graph that have to have one type."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        sites = [site for site in frame.running if not site.node.backward]
        values = [value for site in sites for value in site.node.outputs]
        self._sets = {layer: [layer] for value in values for layer in frame.layers_entered(value)}
        self._busy = {outer for site in sites for outer in self._around(site.layer)}
        # The layer whose type each op takes.
        self._typed_by: dict[Site, str] = {}
        for site in sites if self._sets else ():
            operands = [value for value in site.node.inputs if value.dtype in HALVES]
            layers = [layer for value in operands for layer in self._types_of(value, site)]
            if not operands and site.node.type == "Cast":
                layers = self._around(site.layer)[:1]
            if layers and not site.node.call:
                self._typed_by[site] = layers[0]
                _unite(self._sets, layers)

    def _around(self, path: str) -> list[str]:
        """The Keras layers that a scope lies in, innermost first."""
        parts = path.split("/")
        paths = ("/".join(parts[:end]) for end in range(len(parts), 0, -1))
        return [layer for layer in paths if layer in self._sets]

    def _types_of(self, value: Value, reader: Site) -> Iterator[str]:
        """The layers that may have given a value its type, as one op reads it."""
        entered = self._frame.layers_entered(value)
        if around := [layer for layer in entered if _is_within(reader.layer, layer)]:
            yield around[-1]
            return
        if maker := self._typed_by.get(self._frame.sites[value.node]):
            yield maker
        # A layer with no op, such as a dropout that is off, gives back the tensor that it takes.
        yield from (layer for layer in entered if layer not in self._busy)

    def with_all(self, layers: Iterable[str]) -> list[str]:
        """These layers, and those that are tied to them."""
        return [one for layer in layers for one in (layer, *self._sets.get(layer, ()))]

    def needed_by(self, site: Site) -> list[str]:
        """The layers that make an op float32."""
        layers = [*self._around(site.layer)[:1], *filter(None, [self._typed_by.get(site)])]
        return self.with_all(layers or [site.layer])
