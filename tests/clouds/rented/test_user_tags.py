"""--tag: the user's own tags on all that is rented."""

import pytest

from gpulaunch import UsageError
from gpulaunch.clouds import registry
from gpulaunch.clouds.base import Request
from gpulaunch.spec import settings
from gpulaunch.spec.rental import Rental
from support import write

MAKING = ("RunInstances", "AllocateAddress", "ImportKeyPair", "Create")


def tag_sets(call):
    if "TagSpecifications" not in call.params:
        return [call.params.tags()]
    return [{t["Key"]: t["Value"] for t in s["Tags"]} for s in call.params["TagSpecifications"]]


def preview(cloud, *tags, **more):
    rental = Rental.of(settings.resolve(settings.arguments(tag=list(tags), **more)))
    return registry.get(cloud).preview("job", Request(1, (), rental), online=False)


@pytest.mark.each_cloud
def test_all_that_is_made_has_them_and_so_do_later_machines(user, cloud, home):
    write(home / "config.yaml", "tag: {team: vision, project: old}")
    wanted = {"team": "vision", "project": "a=b, é", "empty": ""}
    user.up("--tag", "project=a=b, é", "--tag", "empty=", "--spot", type=cloud.large)
    said = user.up("--tag", "team=other", machines=3, type=cloud.large).stderr
    assert "keeps the tags" in said
    made = [call for call in cloud.calls if call.action.startswith(MAKING)]
    made = [call for call in made if call.action != "CreateTags"]
    assert len({call.action for call in made}) >= 4 and len(cloud.living()) == 3
    for call in made:
        for tags in tag_sets(call):
            assert wanted.items() <= {k: v or "" for k, v in tags.items()}.items(), call.action
    user.down()
    user.has_nothing()


def test_the_strongest_source_sets_each_key(home, project):
    write(home / "config.yaml", "tag: [a=1, b=1]")
    job = write("job.yaml", "tag: {a: 2, c: 3}")
    found = settings.resolve(settings.arguments(tag=["a=1"]), job)
    assert Rental.of(found).tags == {"a": "1", "b": "1", "c": "3"}


@pytest.mark.parametrize(
    ("cloud_name", "tag", "why"),
    [
        ("aws", "team", "KEY=VALUE"),
        ("aws", "=x", "KEY=VALUE"),
        ("aws", "a=two\nlines", "one line"),
        ("aws", "gpulaunch-owner=bob", "gpulaunch's own"),
        ("aws", "AWS:team=x", "aws:"),
        ("aws", "k" * 129 + "=x", "128"),
        ("aws", "a=" + "v" * 257, "256"),
        ("aliyun", "a=" + "v" * 129, "128"),
        ("aliyun", "aliyun-team=x", "aliyun"),
        ("aliyun", "a=acs:x", "acs:"),
        ("aliyun", "doc=see https://example.com", "https://"),
    ],
)
def test_what_the_cloud_would_refuse_is_refused_with_no_request(home, cloud_name, tag, why):
    with pytest.raises(UsageError, match=why):
        preview(cloud_name, tag)


@pytest.mark.parametrize(("cloud_name", "most"), [("aws", 42), ("aliyun", 13)])
def test_room_is_left_for_our_own(home, cloud_name, most):
    preview(cloud_name, *(f"k{n}=v" for n in range(most)))
    with pytest.raises(UsageError, match=f"at most {most}"):
        preview(cloud_name, *(f"k{n}=v" for n in range(most + 1)))


@pytest.mark.parametrize("cloud_name", ["aws", "aliyun"])
def test_a_new_shared_file_system_has_them(home, cloud_name):
    requests = preview(cloud_name, "team=vision", shared_fs=True).requests
    assert "vision" in str(next(r for r in requests if r["action"] == "CreateFileSystem"))


def test_efs_takes_fewer_characters_than_ec2(home):
    preview("aws", "team=a,b")
    with pytest.raises(UsageError, match="EFS"):
        preview("aws", "team=a,b", shared_fs=True)
