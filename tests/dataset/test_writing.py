import json
import os
import signal
import subprocess
import sys

import pytest

from caselock.curation import splits as split_module
from caselock.dataset.loading import load_dataset
from caselock.dataset.writing import open_transaction
from caselock.domain.errors import CaselockError

KILLED_SPLIT = """
import os, signal
from caselock.api import split

def replace_then_kill(source, target, replace=os.replace):
    replace(source, target)
    if str(target).endswith("b.json"):
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = replace_then_kill
split()
"""

KILLED_STAGING = """
import os, signal, time
from caselock.dataset.writing import open_transaction
from caselock.processes import parallel_map

def kill_parent(parent_pid=os.getpid()):
    os.kill(parent_pid, signal.SIGKILL)
    while os.getppid() == parent_pid:
        time.sleep(0.01)
    return b"{}"

parallel_map.MIN_PARALLEL_SECONDS, os.process_cpu_count = -1, lambda: 2
with open_transaction(".") as tree:
    tree.write({f"cases/s/{number}.json": kill_parent if number == 751 else b"{}" for number in range(1000)})
"""


def read_field(repo, field):
    paths = sorted((repo.root / "cases/s").glob("*.json"))
    return [json.loads(path.read_bytes()).get(field) for path in paths]


def test_concurrent_commands_wait_for_the_lock_and_keep_each_others_changes(repo):
    for name in "abc":
        repo.write_case(name)
    repo.write_file("tags.csv", "id,tags\na,x\nb,x\nc,x\n")
    with open_transaction(repo.root):
        processes = [
            repo.start_process(*arguments, stderr=subprocess.PIPE, text=True)
            for arguments in (["split"], ["import", "tags.csv", "--suite", "s"])
        ]
        messages = [process.stderr.readline() for process in processes]
    for process, message in zip(processes, messages, strict=True):
        process.communicate()
        assert (process.returncode, "Waiting for another" in message) == (0, True)
    assert read_field(repo, "tags") == [["x"]] * 3
    assert all(read_field(repo, "split"))


def test_a_file_saved_while_a_command_runs_is_not_overwritten(repo, monkeypatch):
    for name in "abc":
        repo.write_case(name)
    update_labels = split_module.update_case_labels

    def update_with_concurrent_edit(tree, edits, **options):
        def edit_after_reading():
            yield from edits
            repo.write_case("b", description="edited")

        return update_labels(tree, edit_after_reading(), **options)

    monkeypatch.setattr(split_module, "update_case_labels", update_with_concurrent_edit)
    assert "changed cases/s/b.json while" in repo.run_cli("split", code=2).stderr
    assert read_field(repo, "description") == [None, "edited", None]
    assert read_field(repo, "split") == [None] * 3


def test_a_file_saved_after_a_child_process_loaded_it_is_not_overwritten(repo, always_fork):
    for number in range(40):
        repo.write_case(f"c{number}")
    with open_transaction(repo.root) as tree:
        cases = load_dataset(tree).cases
        for case in cases:
            repo.write_case(case.id, description="edited")
        for case in cases:
            with pytest.raises(CaselockError, match="Nothing was written"):
                tree.write({case.path: tree.read_file(case.path) + b" "})


def test_a_file_that_a_child_process_left_incomplete_is_staged_again(repo, monkeypatch, always_fork):
    parent_pid, write = os.getpid(), os.write

    def write_or_exit(descriptor, data):
        if os.getpid() != parent_pid:
            write(descriptor, data * 2)
            os._exit(1)
        return write(descriptor, data)

    files = {f"cases/s/c{number}.json": b"%d" % number for number in range(1100)}
    monkeypatch.setattr(os, "write", write_or_exit)
    with open_transaction(repo.root) as tree:
        tree.write(files)
    assert {path: (repo.root / path).read_bytes() for path in files} == files


def test_a_child_process_stages_nothing_after_its_parent_is_killed(repo):
    # The output ends only when the child has exited.
    result = subprocess.run([sys.executable, "-c", KILLED_STAGING], cwd=repo.root, stdout=subprocess.PIPE)
    assert result.returncode == -signal.SIGKILL
    staged_names = {path.name for path in repo.root.glob("cases/.transaction*/0/*")}
    assert "750.json" in staged_names and "751.json" not in staged_names


def test_a_file_created_or_saved_during_the_renames_is_not_overwritten(repo, monkeypatch):
    repo.write_case("b")
    replace = os.replace

    def replace_then_edit(source, target):
        replace(source, target)
        if str(target).endswith("a.json"):
            repo.write_case("b", description="edited")
            repo.write_case("c", description="created")

    monkeypatch.setattr(os, "replace", replace_then_edit)
    with open_transaction(repo.root) as tree:
        tree.read_file("cases/s/b.json")
        with pytest.raises(CaselockError, match=r"b\.json, cases/s/c\.json while .* Only the other files"):
            tree.write({f"cases/s/{name}.json": b"{}" for name in "abc"})
    assert read_field(repo, "description") == [None, "edited", "created"]


def test_a_file_saved_in_a_new_directory_just_before_its_rename_is_not_overwritten(repo, monkeypatch):
    rename = os.rename

    def edit_then_rename(source, target):
        repo.write_case("b", description="created")
        rename(source, target)

    monkeypatch.setattr(os, "rename", edit_then_rename)
    with open_transaction(repo.root) as tree, pytest.raises(CaselockError, match=r"changed cases/s/b\.json "):
        tree.write({f"cases/s/{name}.json": b"{}" for name in "abc"})
    assert read_field(repo, "description") == [None, "created", None]


@pytest.mark.parametrize("restored", [False, True])
def test_the_next_command_completes_a_killed_one_unless_it_was_undone(repo, restored):
    for name in "abcd":
        repo.write_case(name)
    repo.commit()
    assert subprocess.run([sys.executable, "-c", KILLED_SPLIT], cwd=repo.root).returncode == -signal.SIGKILL
    assert list(map(bool, read_field(repo, "split"))) == [True, True, False, False]
    if restored:
        repo.run_git("restore", ".")
    repo.write_case("d", description="edited")
    repo.run_cli("new", "e", "--suite", "t")
    assert list(map(bool, read_field(repo, "split"))) == [not restored] * 3 + [False]
    assert read_field(repo, "description")[-1] == "edited"
    assert sorted(os.listdir(repo.root / "cases")) == ["s", "t"]
