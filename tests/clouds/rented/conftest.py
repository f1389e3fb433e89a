import itertools
import os
import threading

import pytest

from support import eventually

NAME = "exp"


class User:
    """Somebody at a terminal, with an account on the simulated cloud."""

    def __init__(self, cli, cloud):
        self.cli, self.cloud = cli, cloud

    def options(self, machines=2, type=None):
        where = ("--cloud", self.cloud.name, "--instance-type", type or self.cloud.small)
        return (*where, "--machines", machines, "--yes")

    def up(self, *more, name=NAME, machines=2, type=None, **options):
        return self.cli("up", name, *self.options(machines, type), *more, **options)

    def start_up(self, *more, name=NAME, machines=2, type=None):
        return self.cli.start("up", name, *self.options(machines, type), *more)

    def down(self, *more, name=NAME, **options):
        return self.cli("down", name, *more, **options)

    def at(self, *actions, number=1, after=False, changing=False, do):
        """Call `do(call)` at the number-th call from now: before the service acts, or `after` that
        and before its reply. Only `actions` count, if any are named, and with `changing` only
        calls that change something. Returns an Event."""
        counter, reached = itertools.count(1), threading.Event()

        def hook(call):
            counts = call.action in (actions or [call.action]) and (call.changes or not changing)
            if counts and next(counter) == number:
                do(call)
                reached.set()

        (self.cloud.after_call if after else self.cloud.before_call).append(hook)
        return reached

    def signal(self, number):
        """To the command that was started last."""
        os.kill(eventually(lambda: self.cli.started)[-1].pid, number)

    def finish(self, process, *statuses):
        """What it wrote to stderr."""
        output, errors = process.communicate()
        assert process.returncode in statuses, output + errors
        assert "Traceback" not in errors, errors
        return errors

    def tried(self):
        """The error code of each launch request, or None."""
        return [call.error for call in self.cloud.called(self.cloud.LAUNCH)]

    def has_one_set(self, count=2, name=NAME):
        """The cloud has these machines and no others, and each answers under its own number."""
        living = self.cloud.living()
        assert len(living) == count, living
        assert len({(instance.zone, instance.type, instance.market) for instance in living}) == 1
        said = self.cli("exec", name, "--", "hostname").stdout.split()
        assert sorted(w for w in said if w.startswith("ip-")) == sorted(i.host.name for i in living)
        return living[0]

    def has_nothing(self):
        assert self.cloud.leftovers() == []
        assert self.cli.json("ls") == []


@pytest.fixture
def user(cli, cloud):
    return User(cli, cloud)


@pytest.fixture
def patient(cloud, monkeypatch):
    """For tests in which listings lag, or many machines end at once, on a busy computer."""
    monkeypatch.setenv("GPULAUNCH_SETTLE_TIMEOUT", "60")
