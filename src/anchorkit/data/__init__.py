"""Datasets. Each format has a reader, and every reader returns the same columnar `Dataset`.

`__init__.pyi` lists the public names. Each loads on first use, so that only those who need them wait for the
readers or for Pillow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
