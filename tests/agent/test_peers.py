"""What run daemons send each other. A peer may be of an earlier release, so it cannot change."""

import inspect
import io

import pytest

from gpulaunch.agent.peers import METHODS, PeerClient
from gpulaunch.agent.run.daemon import RunDaemon
from gpulaunch.common.checkpoints.generations import ManifestEntry
from gpulaunch.common.checkpoints.quiescence import FolderStatus

WIRE = {
    "ping": [],
    "blob": ["blob"],
    "ship": ["job", "keys"],
    "shipped": ["name"],
    "stop": ["attempt"],
    "survey": ["attempt"],
    "stage": ["attempt", "commit", "is_final", "is_lone"],
    "keep": ["attempt", "manifest", "holders"],
    "settle": ["attempt", "keep"],
    "seal": ["attempt"],
    "finale": ["attempt", "needed", "is_done"],
    "blobs": ["sizes"],
    "pack": ["pack"],
    "digest": ["blob", "is_sample"],
    "hold": ["attempt", "manifest", "holders"],
    "drop": ["attempt"],
    "discard": ["attempt", "pruned"],
    "holding": ["attempt", "blobs"],
    "margin": ["attempt", "machine", "seconds"],
    "cache": [],
    "cached": ["pieces"],
}


def parameters(method):
    return list(inspect.signature(method).parameters.values())[1:]


def test_the_client_has_one_method_for_each_verb():
    methods = {name for name, member in vars(PeerClient).items() if inspect.isfunction(member)}
    assert methods - {"__init__"} == set(METHODS.values())
    assert METHODS.keys() == WIRE.keys()


@pytest.mark.parametrize(("verb", "keys"), WIRE.items())
def test_a_request_is_spelt_as_ever_and_the_daemon_takes_it(verb, keys):
    name, sent = METHODS[verb], []
    arguments = {key: f"the {key}" for key in keys}
    into = {"into": io.BytesIO()} if verb in ("blob", "blobs", "pack", "cached") else {}
    client = PeerClient(lambda verb, into=None, **arguments: sent.append((verb, arguments)))
    getattr(client, name)(**arguments, **into)

    assert sent == [(verb, arguments)]
    offered = [each for each in parameters(getattr(PeerClient, name)) if each.name != "into"]
    assert parameters(getattr(RunDaemon, name)) == offered


def test_rows_keep_their_order():
    assert ManifestEntry._fields == ("machine", "entry", "blob", "is_fixed")
    assert FolderStatus._fields == (
        *("changed", "total", "quiet", "edits", "busy"),
        *("has_ended", "is_cut_short", "has_failed", "has_shrunk", "has_raised"),
    )
