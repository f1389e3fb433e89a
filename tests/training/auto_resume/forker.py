"""Imports a framework once, and forks each attempt's workers, since the import takes seconds.

    python forker.py MODULE ADAPTER

Each line of input is a JSON list with a request for each worker. Each line of output lists their
exit statuses.
"""

import json
import os
import runpy
import sys
import traceback
from importlib import import_module
from pathlib import Path

module = import_module(sys.argv[1])
import_module("torch._dynamo")  # Optimizers import it.


class StopAt:
    """Stands in for the output, and makes the stop file when a line is printed for the Nth time."""

    def __init__(self, line, times=1):
        self.line, self.times, self.text = line, times, ""

    def write(self, text):
        self.text += text
        if text == "\n" and self.text.splitlines().count(self.line) == self.times:
            Path(os.environ["GPULAUNCH_STOP_FILE"]).touch()
        return sys.__stdout__.write(text)

    def __getattr__(self, name):
        return getattr(sys.__stdout__, name)


def work(request):
    os.chdir(request["folder"])
    os.environ.update(request["env"])
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if request["stop_at"]:
        sys.stdout = StopAt(*request["stop_at"])
    if request["is_hooked"]:
        schedule = import_module("gpulaunch_training.auto_resume.schedule")
        schedule.MOST_STEPS_PER_VOTE = 1  # So that it stops at the very step.
        import_module(f"gpulaunch_training.auto_resume.{sys.argv[2]}").install(module)
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], exec_globals(request["before"]), "__main__")


def exec_globals(code):
    names = {}
    exec(code, names)
    return names


def fork(request):
    if child := os.fork():
        return child
    status = 0
    try:
        work(request)
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)


for line in sys.stdin:
    children = [fork(request) for request in json.loads(line)]
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]))
