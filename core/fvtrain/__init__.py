"""The kernel's public names. `__init__.pyi` lists them, and each is imported on first use."""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
