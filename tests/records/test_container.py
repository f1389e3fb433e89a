"""What a machine has stored about its container."""

import shutil

from records.samples import ROOT

from gpulaunch.agent.containers import lifecycle
from gpulaunch.agent.paths import AgentPaths


def test_a_jobs_container_is_known_and_outlasts_a_run(tmp_path):
    agent_dir = AgentPaths(str(tmp_path))
    shutil.copytree(ROOT / "8-container-and-marks/container", agent_dir.container())
    assert lifecycle.leave_container(agent_dir)
    container = lifecycle.load(agent_dir)
    assert container.keys() <= lifecycle.Container.__annotations__.keys()
    assert container["config"].keys() <= lifecycle.ContainerConfig.__annotations__.keys()
    assert not lifecycle.is_running(container)
