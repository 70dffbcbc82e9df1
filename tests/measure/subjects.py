"""An object for a real worker process to hold. It fails in whatever way it is asked to."""

import os
import signal
import time

from tuner._core.errors import InputError
from tuner._core.results import Status
from tuner._measure.bench import Fault


class Subject:
    def prepare(self, problem, protocol):
        if problem == "too large":
            raise InputError("too large")
        self.problem = problem
        return "ready"

    def screen(self, behaviour, best_us):
        if behaviour == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if behaviour == "exit":
            print("last words", flush=True)
            os._exit(3)
        if behaviour == "spin":
            time.sleep(60)
        if behaviour in list(Status):
            raise Fault(Status(behaviour), "as asked")
        return os.getpid(), self.problem

    def announce_and_spin(self, path):
        path.write_text(str(os.getpid()))
        time.sleep(60)
