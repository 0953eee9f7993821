"""JAX's ops."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ampcheck._backends.bindings import numpy_like

OPS: dict[str, Callable[..., Any]] = numpy_like.bindings(jnp)
