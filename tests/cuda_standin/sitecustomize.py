"""Loads the stand-in libraries beside this file before torch can load NVIDIA's.

The loader then takes them for every library that has their name. Nothing has to be preloaded, so
the shim meets the libraries in the same order and scope as in production.
"""

import ctypes
from pathlib import Path

for library in sorted(Path(__file__).parent.glob("lib*.so.*")):
    ctypes.CDLL(str(library))
