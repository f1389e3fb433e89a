"""Archives: unpacking them safely, and fetching them over HTTPS."""

import hashlib
import io
import os
import tarfile
import zipfile

import pytest

from gpulaunch.agent.storage import archives
from gpulaunch.common.errors import OperationError
from gpulaunch.errors import UsageError
from gpulaunch.spec import settings
from support import tree
from testbed.storage.imagenet import archive
from testbed.storage.web import Web

FILES = {"a/it's $x.txt": b"one", "b.bin": b"two" * 1000}
TEXTS = {name: data.decode() for name, data in FILES.items()}


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as made:
        for name, data in files.items():
            made.writestr(name, data)
    return buffer.getvalue()


def unpack(tmp_path, data):
    (tmp_path / "archive").write_bytes(data)
    (folder := tmp_path / "deep/data").mkdir(parents=True)
    archives.unpack(str(tmp_path / "archive"), str(folder), "it")
    return folder


@pytest.mark.parametrize("kind", ["w", "w:gz", "w:bz2", "w:xz", "zip"])
def test_each_kind_is_known_by_its_content(tmp_path, kind):
    data = zipped(FILES) if kind == "zip" else archive(FILES, kind)
    assert tree(unpack(tmp_path, data)) == TEXTS


def test_links_that_stay_inside_are_kept(tmp_path):
    links = {"c/soft": link("../b.bin"), "hard": link("b.bin", tarfile.LNKTYPE)}
    found = tree(unpack(tmp_path, archive(FILES | links)))
    assert found["c/soft"] == found["hard"] == TEXTS["b.bin"]


@pytest.mark.parametrize(
    "files",
    [
        {"../escaped": b"x"},
        {"a/../../escaped": b"x"},
        {"TOP/escaped": b"x"},
        {"out": link("..")},
        {"out": link("TOP")},
        {"out": link("../../archive", tarfile.LNKTYPE)},
        {"here": link("."), "out": link("here/..")},
        {"out": link(".."), "out/escaped": link("x")},
        {"device": {"type": tarfile.CHRTYPE}},
    ],
    ids=str,
)
def test_what_leads_outside_is_refused(tmp_path, files):
    def placed(content):
        if isinstance(content, bytes) or "linkname" not in content:
            return content
        return content | {"linkname": content["linkname"].replace("TOP", str(tmp_path))}

    files = {name.replace("TOP", str(tmp_path)): placed(value) for name, value in files.items()}
    with pytest.raises(OperationError, match="it is refused: its entry"):
        unpack(tmp_path, archive(files))
    assert sorted(os.listdir(tmp_path)) == ["archive", "deep"]
    assert os.listdir(tmp_path / "deep") == ["data"]


def test_a_zip_entry_that_leads_outside_is_refused(tmp_path):
    with pytest.raises(OperationError, match="leads outside"):
        unpack(tmp_path, zipped({"../escaped": b"x"}))


@pytest.mark.parametrize(
    "data",
    [archive(FILES)[:1024], archive(FILES)[:2000], archive(FILES, "w:gz")[:-6], b"<html>" * 200],
    ids=["between entries", "within one", "in the checksum", "a web page"],
)
def test_one_that_is_cut_short_is_not_taken_for_whole(tmp_path, data):
    with pytest.raises(OperationError, match=r"damaged|not a tar"):
        unpack(tmp_path, data)


@pytest.mark.parametrize(
    "data",
    [archive(FILES) + archive({"more": b"x"}), bytes(1024) + archive(FILES)[1024:], bytes(10_240)],
    ids=["two in one", "a hole", "only zeros"],
)
def test_zeros_do_not_hide_entries(tmp_path, data):
    with pytest.raises(OperationError, match="damaged"):
        unpack(tmp_path, data)


def test_a_zip_with_deflate64_is_refused(tmp_path):
    data = bytearray(zipped(FILES))
    data[8] = data[data.find(b"PK\1\2") + 10] = 9
    with pytest.raises(OperationError, match="compression"):
        unpack(tmp_path, data)


@pytest.fixture
def web(tmp_path, monkeypatch):
    with Web(tmp_path) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(server.authority))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def run(cli, source, **options):
    how = ("--name", "job", "--keep", "--launcher", "none", "--data", source)
    return cli("run", *how, "--", "sh", "-c", 'echo has $(ls "$GPULAUNCH_DATA_DIR")', **options)


@pytest.mark.full
def test_a_download_goes_on_where_it_broke_off_and_is_not_repeated(cli, web):
    web.body, web.most = archive({"big": os.urandom(1_000_000)}), 100_000
    done = run(cli, f"{web.url}?signature=private")
    assert "has big" in done.stdout and "private" not in done.stderr
    assert len(web.body) <= web.sent < len(web.body) + 10
    assert "unchanged" in run(cli, f"{web.url}?signature=private").stderr
    web.body = archive({"other": b"x"})
    assert "has other\n" in run(cli, web.url).stdout


def test_a_download_leaves_tls_only_with_a_checksum(cli, web, tmp_path):
    (tmp_path / "plain").mkdir()
    with Web(tmp_path / "plain", has_tls=False) as plain:
        web.moved_to, plain.body = plain.url, archive({"good": b"x"})
        assert "no TLS" in run(cli, web.url, status=2).stderr
        checked = f"{web.url}#sha256={hashlib.sha256(plain.body).hexdigest()}"
        assert "has good" in run(cli, checked).stdout


def test_bad_data_ends_the_run_and_leaves_nothing_that_passes_for_whole(cli, web, home):
    assert "404" in run(cli, web.url.replace("file", "gone"), status=2).stderr
    assert not cli.json("ls")
    web.body = archive({"good": b"x"})
    right = f"{web.url}#sha256={hashlib.sha256(web.body).hexdigest()}"
    assert "has good" in run(cli, right).stdout
    assert "has the SHA-256" in run(cli, f"{web.url}#sha256={'0' * 64}", status=2).stderr
    good, web.body = web.body, archive({"first": b"x", "../escaped": b"x"})
    refused = run(cli, web.url, status=2)
    assert "'../escaped' leads outside" in refused.stderr and "has" not in refused.stdout
    assert not [*home.rglob("escaped"), *home.rglob("first")]
    web.body = good
    assert "has good\n" in run(cli, right).stdout


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("http://127.0.0.1/a.tar", "#sha256="),
        ("https://me:hunter2@127.0.0.1/a.tar", "password"),
        ("https://127.0.0.1/a.tar#sha256=abc", "64 hexadecimal"),
        ("s3://Bucket/a", "bucket's name"),
        ("s3://bucket/a/../b", "'..'"),
        ("gs://bucket/a", "s3://, oss:// or https://"),
    ],
)
def test_a_bad_address_is_refused(home, source, complaint):
    with pytest.raises(UsageError, match=complaint) as raised:
        settings.resolve(settings.arguments(data=source))
    assert "hunter2" not in str(raised.value)
