"""Prefect flows for nightly ML tests.

The public names are those in __init__.pyi. They load on first use, so that the command starts quickly.
"""

import lazy_loader

from . import triage

del triage  # the name is the function's; Python binds it to the package only at this first import

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
