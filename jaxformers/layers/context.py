"""What one forward pass carries besides its activations: the back end, the mesh, dropout's key and the hooks."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.kernels.backends import Implementation

Hook = Callable[[Array], Array]


def module_name(path: tuple) -> str:
    return ".".join(map(str, path))


def automatic(mesh: Mesh | None) -> Mesh | None:
    """The same devices and names, with axes along which the compiler chooses the shardings."""
    return None if mesh is None else Mesh(mesh.devices, mesh.axis_names)


def activation_points(root: nnx.Module) -> dict[str, tuple[int, str]]:
    """Every activation that a hook can reach, by name: a module's path, then one of its `points`."""
    return {
        f"{module_name(path)}.{point}": (id(module), point)
        for path, module in nnx.iter_modules(root)
        for point in getattr(module, "points", ())
    }


class Context:
    """Lives for one traced call. Without hooks or a key it adds nothing to the compiled program."""

    def __init__(
        self,
        root: nnx.Module,
        implementation: Implementation | None = None,
        key: Array | None = None,
        hooks: Mapping[str, Hook] | None = None,
    ) -> None:
        self.implementation = implementation
        self.mesh = automatic(getattr(root, "mesh", None))
        self._key, self._draws = key, 0
        points = activation_points(root) if hooks else {}
        self._hooks = {points[name]: hook for name, hook in (hooks or {}).items()}

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def is_hooked(self, module: nnx.Module, point: str) -> bool:
        return (id(module), point) in self._hooks

    def tap(self, module: nnx.Module, point: str, x: Array) -> Array:
        """Show an activation to its hook, if it has one, and go on with what the hook returns."""
        return self._hooks[id(module), point](x) if self.is_hooked(module, point) else x

    def drops(self, rate: float) -> bool:
        return self._key is not None and rate > 0

    def dropout(self, x: Array, rate: float) -> Array:
        if self._key is None or rate == 0:
            return x
        self._draws += 1
        kept = jax.random.bernoulli(jax.random.fold_in(self._key, self._draws), 1 - rate, x.shape)
        return jnp.where(kept, x / (1 - rate), 0)
