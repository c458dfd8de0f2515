"""The typed intermediate representation that the checker builds and the backends lower."""

from gnnspec.compiler.ir import ops

__all__ = ["ops"]  # Importing `ops` fills the registry.
