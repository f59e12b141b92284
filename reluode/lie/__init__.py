"""Lie brackets, Hörmander's rank condition, and steering with fixed vector fields."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
