import pytest

from feedline.datasets._storage import find, urls
from tests.datasets.storage.stores import run_with_store


@pytest.mark.timeout(600)
def test_against_servers():
    run_with_store("tests/datasets/storage/cases.py")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://KEY:se/cr+et@bucket/a?.tar", ("s3", "KEY:se/cr+et", "bucket/a?.tar", "")),
        ("S3://bucket/a@b:c.tar?token=x", ("s3", "", "bucket/a@b:c.tar", "token=x")),
        ("https://me@x.test:p@ss@host/a#b", ("https", "me@x.test:p@ss", "host/a", "")),
        ("http://me:a b#c?@host/a?sig", ("http", "me:a b#c?", "host/a", "sig")),
        ("http://host:80/a@b?to=c@d", ("http", "", "host:80/a@b", "to=c@d")),
        ("http://[::1]:80/a@b", ("http", "", "[::1]:80/a@b", "")),
    ],
)
def test_logins_and_queries_are_told_from_paths(text, parts):
    assert urls.parse(text, "paths") == parts


def test_other_peoples_messages_lose_their_secrets():
    options = {"headers": {"Authorization": "Bearer t0ken\n"}, "region_name": "moon-1"}
    text = "GET 'https://me:pw@host/a?sig=abc&b=c' in moon-1: bad header 'Bearer t0ken\\n'"
    expected = "GET 'https://host/a' in moon-1: bad header '*** ***\\n'"
    assert urls.redact(text, options) == expected


@pytest.mark.parametrize(
    "path",
    [
        "https:/me:hush@host.test/a.tar",
        "pipe:curl -H 'Authorization: hush' a.tar",
        "simplecache::memory://me:hush@bucket/a.tar",
        "memory://me:hush@bucket/a.tar",
        "memory://bucket/a.tar?secret=hush",
    ],
)
def test_forms_that_are_not_read_are_refused_without_being_quoted(path):
    with pytest.raises(ValueError, match=r"paths|storage_options") as caught:
        find(path)
    assert "hush" not in str(caught.value)


def test_other_file_systems_work_too(tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe(f"{tmp_path}/d/a.bin", b"in memory")
    (tmp_path / "a.bin").write_bytes(b"on a disk")
    files = find([f"memory://{tmp_path}", f"file://{tmp_path}"])
    assert [(f.relative, f.read(3, 6)) for f in files] == [
        ("d/a.bin", b"memory"),
        ("a.bin", b"a disk"),
    ]
