"""The architectures that qcc has. Each file registers a family, and most build on `Transformer`."""

import pkgutil
from importlib import import_module

from qcc.llm.families.transformer import Transformer

__all__ = ["Transformer"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
