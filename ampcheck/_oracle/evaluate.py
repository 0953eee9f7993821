"""Runs a formula forward and backward in one arithmetic. Pullbacks run on traced arrays too."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape, format_of, widen
from ampcheck._ops import Op
from ampcheck._oracle import rules  # noqa: F401  (fills the table of handlers)
from ampcheck._oracle.arithmetic import Arithmetic
from ampcheck._oracle.substitutes import tracing_in, with_substitutes
from ampcheck._oracle.traced import Node, Traced, call, constant
from ampcheck._tensors import OUT, gradient_name, mutated_name, named_outputs


def plain_outputs(
    op: Op, inputs: Mapping[str, Array], attrs: Mapping[str, Any]
) -> dict[str, Array]:
    """The formula on plain float64 arrays. They are copies, since it may write to them."""
    given = {name: np.array(widen(x) if format_of(x) else x) for name, x in inputs.items()}
    with np.errstate(all="ignore"):
        returned = with_substitutes(op.formula)(**given, **attrs)
    mutates = op.mutates or ()
    outputs = named_outputs(returned, mutates) | {mutated_name(n): given[n] for n in mutates}
    return {name: np.asarray(value) for name, value in outputs.items()}


class Evaluation:
    """`inputs` holds the arithmetic's own data for floats, and NumPy arrays for the rest."""

    def __init__(
        self,
        formula: Callable[..., Any],
        arithmetic: Arithmetic,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any],
        backward: Callable[..., Any] | None = None,
        mutates: Collection[str] = (),
    ) -> None:
        self._arithmetic, self._backward = arithmetic, backward
        self._inputs, self._attrs = inputs, attrs
        floats = {name: data for name, data in inputs.items() if data.dtype.kind == "f"}
        self._leaves = {name: Node(data, differentiable=True) for name, data in floats.items()}
        with np.errstate(all="ignore"), tracing_in(arithmetic):
            arguments = self._arguments()
            returned = named_outputs(with_substitutes(formula)(**arguments), mutates)
            self._mutated = {mutated_name(name): arguments[name] for name in mutates}
            self._outputs = {
                name: value if isinstance(value, Traced) else constant(arithmetic, value)
                for name, value in (returned | self._mutated).items()
            }

    def _arguments(self) -> dict[str, Any]:
        """Fresh ones each time, because a formula may write to its arguments."""
        inputs = {
            name: Traced(self._arithmetic, self._leaves[name]) if name in self._leaves else x.copy()
            for name, x in self._inputs.items()
        }
        # Kernels compute with float attributes too, and linspace has nothing else to trace.
        return inputs | {
            name: constant(self._arithmetic, value, value) if isinstance(value, float) else value
            for name, value in self._attrs.items()
        }

    @property
    def outputs(self) -> dict[str, Any]:
        return {name: output.node.data for name, output in self._outputs.items()}

    @property
    def returned(self) -> dict[str, Any]:
        """The outputs without the inputs that changed in place."""
        return {name: x for name, x in self.outputs.items() if name not in self._mutated}

    def depends(self, output: str, wrt: Collection[str] | None) -> bool:
        """Whether a gradient can flow from the output to one of these inputs, or to any."""
        return not set(self._among(wrt).values()).isdisjoint(_ancestors(self._outputs[output].node))

    def _among(self, wrt: Collection[str] | None) -> dict[str, Node]:
        return {name: x for name, x in self._leaves.items() if wrt is None or name in wrt}

    def _by_name(self, returned: Any, leaves: Mapping[str, Node]) -> list[Traced]:
        """An explicit backward returns gradients in order, or by name if inputs are optional."""
        if not isinstance(returned, dict):
            returned = dict(zip(self._leaves, named_outputs(returned).values(), strict=True))
        return [_unbroadcast(returned[name], leaf.data.shape) for name, leaf in leaves.items()]

    def gradients(
        self, cotangents: Mapping[str, Any], wrt: Collection[str] | None = None
    ) -> dict[str, Any]:
        """For these float inputs, or for each. The cotangents go by output."""
        leaves = self._among(wrt)
        seeds = {name: Traced(self._arithmetic, Node(x)) for name, x in cotangents.items()}
        with np.errstate(all="ignore"), tracing_in(self._arithmetic):
            if self._backward:
                returned = self._backward(seeds[OUT], self._outputs[OUT], **self._arguments())
                found = self._by_name(returned, leaves)
            else:
                pairs = [(self._outputs[name], seed) for name, seed in seeds.items()]
                found = _backpropagate(pairs, list(leaves.values()))
        return {gradient_name(name): x.node.data for name, x in zip(leaves, found, strict=True)}


def _backpropagate(seeds: Sequence[tuple[Traced, Traced]], inputs: Sequence[Node]) -> list[Traced]:
    """The inputs' gradients, by reverse mode. `seeds` pairs outputs with their cotangents."""
    arithmetic = seeds[0][0].arithmetic
    pending: dict[Node, Traced] = {}
    for output, cotangent in seeds:
        node = output.node
        pending[node] = pending[node] + cotangent if node in pending else cotangent
    partly_unused: set[Node] = set()
    nodes, wanted = _ancestors(*pending), set(inputs)
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.operands):
            wanted.add(node)
    for node in nodes:
        if node.step is None or node not in pending:
            continue
        incoming = pending.pop(node)
        result, *operands = (Traced(arithmetic, Node(n.data)) for n in (node, *node.operands))
        for operand, pullback in zip(node.operands, node.step.pullbacks, strict=False):
            if pullback is None or operand not in wanted:
                continue
            share = pullback(incoming, result, *operands)
            if node in partly_unused and node.step.elementwise:
                # An untaken branch contributes exactly zero, even where its derivative is NaN.
                share = call("where", np.isnan(share) & (incoming == 0), 0.0, share)
            if node in partly_unused or node.step.selects:
                partly_unused.add(operand)
            share = _unbroadcast(share, operand.data.shape)
            pending[operand] = pending[operand] + share if operand in pending else share
    unreached = (node for node in inputs if node not in pending)
    pending |= {node: constant(arithmetic, np.zeros(node.data.shape)) for node in unreached}
    return [pending[node] for node in inputs]


def _ancestors(*outputs: Node) -> list[Node]:
    """These nodes and all that a gradient reaches from them, the latest first."""
    found, frontier = set(outputs), list(outputs)
    while frontier:
        new = {operand for operand in frontier.pop().operands if operand not in found}
        found |= new
        frontier += new
    return sorted(found, key=lambda node: node.serial, reverse=True)


def _unbroadcast(share: Traced, shape: Shape) -> Any:
    """Sums over the axes along which the operand was repeated."""
    if share.shape == shape:
        return share
    padded = (1,) * (share.ndim - len(shape)) + shape
    repeated = tuple(axis for axis, size in enumerate(padded) if size != share.shape[axis])
    return share.sum(axis=repeated).reshape(shape)
