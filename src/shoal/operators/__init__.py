"""One module for each operator, or family of like operators, with what every stage needs of it.

Importing this package imports all of them. See docs/internals/adding-an-operator.md.
"""

import importlib
import pkgutil

from shoal.operators.registry import OPERATORS, has, of

__all__ = ["OPERATORS", "has", "of"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
