"""Find the attention heads behind a behaviour, edit them, measure the regressions and export the edit."""

import lazy_loader

__version__ = "0.5.0"

# `__init__.pyi` lists the public names. Importing torch takes seconds, so each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
