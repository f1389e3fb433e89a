"""Machines in mainland China get mirrors with no settings."""

import pytest

import gpulaunch
from testbed.aliyun.catalog import GPU_IMAGE


@pytest.mark.parametrize(
    ("options", "has_mirrors"),
    [
        ({"region": "cn-beijing"}, True),
        pytest.param({"region": "ap-southeast-1"}, False, marks=pytest.mark.full),
        pytest.param({"image_name": GPU_IMAGE}, False, marks=pytest.mark.full),
    ],
)
def test_built_in_images_use_mirrors_in_mainland_regions(aliyun, project, options, has_mirrors):
    task = gpulaunch.make_task("job", cloud="aliyun", **options)
    mirrors = [
        "http://mirrors.cloud.aliyuncs.com/pypi/simple/",
        "mirrors.cloud.aliyuncs.com",
        "https://mirrors.tuna.tsinghua.edu.cn/anaconda/cloud",
    ]
    found = task.run("echo $PIP_INDEX_URL $PIP_TRUSTED_HOST $CONDA_CHANNEL_ALIAS").split()
    assert found == (mirrors if has_mirrors else [])
