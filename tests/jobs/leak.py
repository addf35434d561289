"""Keeps 300 kB more in each of as many steps as its argument says."""

import sys
import time


def main(steps):
    kept = []
    for step in range(steps):
        kept.append(b"x" * (300_000 + step))  # LEAKS
        time.sleep(0.005)


main(int(sys.argv[1]))
