"""programs/puppet.c under the shim: a job that allocates what it is told, when it is told."""

import os
import signal

from harness import compiled, pool, recorder_of, start, wait_for


class Puppet:
    def __init__(self, *wrapper, **variables):
        self.process = start(*wrapper, compiled("puppet.c"), **variables)
        self.tell("churn 0")

    def tell(self, *lines):
        for line in lines:
            print(line, file=self.process.stdin)
            assert self.process.stdout.readline() == "done\n"

    def end(self, code=0):
        _, said = self.process.communicate(f"exit {code}\n", timeout=60)
        assert self.process.returncode == code
        return said

    def kill(self):
        self.process.kill()
        self.process.communicate()


def heap(found):
    row = pool(found, "heap")
    return row["allocations"], row["peak_bytes"], row["live_bytes"]


def kill_recorder():
    os.kill(recorder_of(), signal.SIGKILL)
    wait_for(lambda: recorder_of() is None)
