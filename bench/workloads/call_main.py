"""Calls `main` in a C library, because memray can start only Python programs."""

import ctypes
import sys

arguments = [argument.encode() for argument in sys.argv[1:]]
argv = (ctypes.c_char_p * len(arguments))(*arguments)
code = ctypes.CDLL(sys.argv[1]).main(len(arguments), argv)
ctypes.CDLL(None).fflush(None)
sys.exit(code)
