"""A launch script in the manner of Alibaba's demos. It prints the time of each phase."""

import contextlib
import sys
import time

import ncluster
from ncluster import ncluster_globals

data_url, install_script = sys.argv[1:]
ncluster.set_backend("aliyun")
ncluster_globals.set_should_disable_nas(True)


@contextlib.contextmanager
def phase(name):
    began = time.monotonic()
    yield
    print(f"phase: {name:<22}{time.monotonic() - began:5.1f} s", flush=True)


def make_job():
    return ncluster.make_job(
        name="line",
        num_tasks=2,
        instance_type="ecs.gn6v-c8g1.2xlarge",
        spot=True,
        disable_nas=True,
        install_script=install_script,
    )


with phase("rent and install"):
    job = make_job()
with phase("upload"):
    job.run("mkdir demo")
    job.upload("model.py", "demo")
with phase("download and unpack"):
    job.run("cd /root/demo")
    job.run(f"python3 -c \"import urllib.request as r; r.urlretrieve('{data_url}', 'data.tgz')\"")
    job.run("tar xzf data.tgz")
with phase("activate conda"):
    job.run("conda activate torch_2_py311")
with phase("mpirun"):
    hosts = ",".join(f"{task.ip}:{task.num_gpus}" for task in job.tasks)
    job.tasks[0].run(
        f"mpirun --allow-run-as-root -np 2 --npernode 1 --host {hosts} --bind-to none "
        "--mca btl_tcp_if_include ens5 -x NCCL_DEBUG=INFO -x PATH -x GLOO_SOCKET_IFNAME=ens5 "
        f"-x MASTER_ADDR={job.tasks[0].ip} -x MASTER_PORT=6006 python model.py train"
    )
with phase("inference"):
    job.tasks[0].run("python model.py predict 10 > prediction")
with phase("stop"):
    job.stop()
with phase("start again by name"):
    job = make_job()
print("prediction:", job.tasks[0].read("/root/demo/prediction").strip())
for task in job.tasks:
    print("files:", *task.run("cd /root/demo && cat trained ../installs && ls data").split())
with phase("release"):
    job.kill()
