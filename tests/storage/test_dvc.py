"""What may enter the folder remote, however the DVC configuration spells it."""

import subprocess
import sys

import pytest
from dvc.utils.serialize import load_yaml

from caselock.domain.errors import CaselockError
from caselock.operations import push_pull
from caselock.storage import dvc
from caselock.storage.project import Project

PRODUCTION = {"kind": "production", "consent": "terms 7.2", "expiry": "2999-01-01"}


def set_default_remote(repo, url, name="alias"):
    repo.write_file(".dvc/config.local", f"[core]\n  remote = {name}\n['remote \"alias\"']\n  url = {url}\n")


@pytest.mark.parametrize(
    ("url", "name", "expected"),
    [
        ("remote://caselock/team", "alias", ".dvc-store/team"),
        ("remote://CaseLock", "ALIAS", ".dvc-store"),
        ("remote://inherited/repo/store", '"alias"', "store"),
        ("file://{root}/.dvc-store", "alias", ".dvc-store"),
        ("local://{root}/.dvc-store", "alias", ".dvc-store"),
        ("'../.dvc-store'  # a comment", "alias", ".dvc-store"),
        ("../../link/.dvc-store", "alias", ".dvc-store"),
        ("remote://inherited/elsewhere", "alias", None),
        ("s3://bucket/runs", "alias", None),
    ],
)
def test_remote_directory_is_resolved(repo, tmp_path, monkeypatch, url, name, expected):
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path / "global"))
    repo.write_file("../global/config", f"['remote \"inherited\"']\nurl = {tmp_path}\n")
    (tmp_path / "link").symlink_to(repo.root)
    set_default_remote(repo, url.format(root=repo.root), name)
    assert dvc.find_remote_directory(Project(repo.root)) == (expected and repo.root / expected)


@pytest.mark.parametrize("url", ["remote://alias/x", "remote://missing/x", "'unterminated"])
def test_unresolvable_remote_is_an_error(repo, url):
    set_default_remote(repo, url)
    with pytest.raises(CaselockError, match="DVC"):
        dvc.find_remote_directory(Project(repo.root))


def test_production_case_is_pushed_once_committed_with_consent(repo):
    set_default_remote(repo, "remote://caselock/team")
    repo.write_agent()
    repo.write_case("a", initial={"phone": "13815557001"}, source=PRODUCTION)
    repo.run_cli("run", "echo")
    assert "is not committed" in repo.run_cli("push", code=2).output
    repo.commit()
    for change, problem in [({"consent": "withdrawn"}, "no consent"), ({"expiry": "2001-01-01"}, "expired")]:
        repo.write_case("a", initial={"phone": "13815557001"}, source=PRODUCTION | change)
        assert problem in repo.run_cli("push", code=2).output
    assert not (repo.root / ".dvc-store").exists()
    repo.run_git("restore", "cases")
    repo.run_cli("push")
    assert (repo.root / ".dvc-store" / "team" / "files").is_dir()

    repo.write_case("a", initial={"phone": "13812345678"}, source=PRODUCTION)
    repo.commit()
    repo.run_cli("run", "echo")
    assert "personal data" in repo.run_cli("push", code=2).output


def test_pointers_are_those_that_dvc_add_writes(repo):
    repo.write_agent()
    repo.write_case("a")
    repo.run_cli("run", "echo")
    repo.run_cli("push")
    pointers = {path: path.read_text() for path in repo.root.rglob("*.zst.dvc")}
    for path in pointers:
        path.unlink()
    targets = [path.with_suffix("") for path in pointers]
    subprocess.run([sys.executable, "-m", "dvc", "add", "--quiet", *targets], cwd=repo.root, check=True)
    assert len(pointers) == 4 and pointers == {path: path.read_text() for path in pointers}


@pytest.mark.parametrize("md5", ["1" * 32, "0" * 32, "12e" + "0" * 29, "0b" + "1" * 30])
def test_a_hash_that_looks_like_a_number_stays_text(tmp_path, monkeypatch, md5):
    (path := tmp_path / "a.jsonl.zst").touch()
    monkeypatch.setattr(dvc, "compute_file_hash", lambda _: md5)
    dvc._update_pointer(path)
    pointer = dvc.get_pointer_path(path)
    assert load_yaml(str(pointer))["outs"][0]["md5"] == dvc.read_pointer_hash(pointer) == md5


def test_key_in_a_file_that_is_not_utf8_is_refused(repo):
    repo.write_file("tools/notes.txt", "密钥".encode("gb18030") + b" sk-" + b"a1" * 15)
    repo.write_agent()
    repo.append_config('files = ["tools/notes.txt"]')
    repo.write_case("a")
    repo.run_cli("lock", "echo")
    assert "holds an API key" in repo.run_cli("push", code=2).output


def test_a_pushed_pack_is_scanned_again_only_for_new_secrets(repo, monkeypatch):
    token, scanned_paths, iter_contents = "q7Zx4Lm9Rt2Vb8Kd", [], push_pull._iter_contents
    monkeypatch.setattr(
        push_pull, "_iter_contents", lambda path: scanned_paths.append(path) or iter_contents(path)
    )
    set_default_remote(repo, "../../outside")
    repo.write_agent(source=f"def agent(input, chat): return {token[::-1]!r}[::-1]")
    repo.write_case("a")
    repo.run_cli("run", "echo")
    repo.run_cli("push")
    assert scanned_paths
    scanned_paths.clear()
    assert repo.run_json("push")["files"]
    assert not scanned_paths
    monkeypatch.setenv("SHOP_API_KEY", token)
    assert "the value of SHOP_API_KEY" in repo.run_cli("push", code=2).output
