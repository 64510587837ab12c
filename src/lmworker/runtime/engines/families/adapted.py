"""Notes which of a family's matrices stand for which of an adapter's targets."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Linear, Module

from lmworker.runtime.adapters.targets import Target, Targets
from lmworker.runtime.engines.families.ops import Loader, Matrix


class Adapted(NamedTuple):
    """A matrix that adapters can add to. Its targets' outputs lie end to end."""

    matrix: Matrix
    targets: tuple[Target, ...]


def unwrap(matrix: Matrix) -> tuple[Matrix, tuple[Target, ...]]:
    """A supplier's own matrix, and any targets."""
    return matrix if isinstance(matrix, Adapted) else (matrix, ())


class AdaptingLoader:
    """A `Loader` around a supplier's. Experts and their routers take no adapter."""

    def __init__(self, loader: Loader, model: Any, targets: Targets) -> None:
        self._loader = loader
        self._targets = targets
        self._names = {module: name for name, module in model.named_modules()}

    def linear(self, *layers: Module) -> Matrix:
        """Linear layers as one matrix."""
        return self._adapted(self._loader.linear(*layers), layers)

    def gated(self, gate: Module, up: Module) -> Matrix:
        """Two linear layers."""
        return self._adapted(self._loader.gated(gate, up), (gate, up))

    def experts(self, gate_up: Tensor, down: Tensor) -> tuple[Matrix, Matrix]:
        """As the supplier has them."""
        return self._loader.experts(gate_up, down)

    def embedding(self, table: Any) -> Matrix:
        """An embedding table."""
        ids, width = table.weight.shape
        target = self._targets.add(self._names[table], ids, width, is_embedding=True)
        return Adapted(self._loader.embedding(table), (target,))

    def _adapted(self, matrix: Matrix, layers: tuple[Any, ...]) -> Matrix:
        if not all(isinstance(layer, Linear) for layer in layers):
            return matrix
        add = self._targets.add
        targets = [add(self._names[each], each.in_features, each.out_features) for each in layers]
        return Adapted(matrix, tuple(targets))
