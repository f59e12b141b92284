"""Learning as simultaneous control: one piecewise-constant control steers all the data.

The public names are listed in `__init__.pyi` and load on first use, so that importing the
package neither starts JAX nor changes its settings.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
