"""Every speed target, beside the peers. bench_commands.py times each command and API function.

    python tests/benchmarks/bench.py [SECTION...] [--peers VENV] [--baseline VENV] [--promptfoo PROGRAM]

The first VENV has pydantic-evals, openai and inspect-ai, and the second has caselock 0.1.0. A section whose
program is not given is skipped. Everything talks to loopback only.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import bench_history
from benchmarks.timing import (
    isolate_environment,
    measure_peak_megabytes,
    missed_targets,
    print_comparison,
    print_limit,
    print_row,
    sum_file_sizes,
    time_caselock,
    time_command,
)
from benchmarks.workloads import build_dataset, delete_runs, edit_one_case, serve_slow_model
from support import CASELOCK, Repo, start_dask_cluster

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DVC = [sys.executable, "-m", "dvc"]
#: promptfoo tries to report its use even with telemetry off, so it gets a network with only loopback.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def prepare_workload(name, count, **shape):
    """As committed: with no runs, and the caches that earlier commands left."""
    repo = build_dataset(options.keep / f"{name}-{count}", count, **shape)
    delete_runs(repo)
    return repo


def clone_repository(repo, name):
    """A fresh clone, in the directory `name` beside `repo`."""
    clone = Repo(repo.root.with_name(name))
    shutil.rmtree(clone.root, ignore_errors=True)
    repo.run_git("clone", "--quiet", ".", clone.root)
    return clone


def delete_caches(repo):
    shutil.rmtree(repo.root / ".git" / "caselock", ignore_errors=True)


def compare_in_turns(label, measure_own, peer, measure_peer, target, round_count, unit="s"):
    """The two alternate, because a shared machine's speed varies from minute to minute."""
    rounds = [(measure_own(), measure_peer()) for _ in range(round_count)]
    own_value, peer_value = map(statistics.median, zip(*rounds, strict=True))
    print_comparison(label, own_value, peer, peer_value, target, unit)


def benchmark_pydantic_evals():
    repo = prepare_workload("plain", 10_000)

    def compare_with_peer(label, line, mode, target, prepare=None):
        peer = [options.peers / "bin" / "python", BENCHMARK_DIRECTORY / "peers" / "with_pydantic_evals.py"]
        measure_own = partial(time_caselock, repo, *line.split(), prepare=prepare)
        measure_peer = partial(time_command, repo.root.parent, *peer, mode)
        compare_in_turns(
            label, measure_own, "pydantic-evals", measure_peer, target, 3 if mode == "model" else 7
        )

    reset_clone = partial(delete_runs, repo, caches=True)
    compare_with_peer("`run`, 10,000 cases, in a fresh clone", "run echo", "function", 3, reset_clone)
    compare_with_peer("`run`, 10,000 cases", "run echo", "function", 4)
    compare_with_peer("`rescore`, 10,000 trials", "rescore latest", "rescore", 8)
    with serve_slow_model():
        compare_with_peer("`run`, 10,000 requests of 50 ms, 64 at once", "run model", "model", 2.8)


def benchmark_inspect():
    def peer(repo, task, *arguments):
        logs = repo.root.parent / f"inspect-{task}"
        shutil.rmtree(logs, ignore_errors=True)
        settings = [
            "-T",
            f"rows={repo.root.parent / 'rows.jsonl'}",
            "--max-connections",
            64,
            "--log-dir",
            logs,
        ]
        return time_command(
            BENCHMARK_DIRECTORY / "peers",
            program,
            "eval",
            f"with_inspect.py@{task}",
            *settings,
            *arguments,
            *quiet,
        ), logs

    program, quiet = options.peers / "bin" / "inspect", ["--display", "none"]
    repo = prepare_workload("plain", 10_000)
    print_comparison(
        "`--help`",
        time_caselock(repo, "--help", round_count=9),
        "Inspect",
        time_command(BENCHMARK_DIRECTORY, program, "--help", round_count=3),
        10,
    )
    peer_value, logs = peer(repo, "function")
    print_comparison("`run`, 10,000 cases", time_caselock(repo, "run", "echo"), "Inspect", peer_value, 40)
    sizes = sum_file_sizes(repo.root / "runs") / 10_000, sum_file_sizes(logs) / 10_000
    print_comparison("stored for each trial", sizes[0], "Inspect", sizes[1], 4, "B")
    [log] = logs.glob("*.eval")
    scorer = [
        "--scorer",
        "match",
        "-S",
        "location=any",
        "--action",
        "overwrite",
        "--output-file",
        logs / "new.eval",
    ]
    peer_value = time_command(BENCHMARK_DIRECTORY, program, "score", log, *scorer, *quiet)
    print_comparison(
        "`rescore`, 10,000 trials",
        time_caselock(repo, "rescore", "latest", round_count=3),
        "Inspect",
        peer_value,
        50,
    )
    with serve_slow_model():
        repo = prepare_workload("world", 1000, world=True)
        peer_value, _ = peer(repo, "tools", "--model", "openai/stub", "-M", "responses_api=false")
        print_comparison(
            "`run`, 1,000 loops of three requests",
            time_caselock(repo, "run", "model", round_count=3),
            "Inspect",
            peer_value,
            10,
        )


def benchmark_promptfoo():
    repo = prepare_workload("plain", 10_000)
    shutil.rmtree(directory := repo.root.with_name("promptfoo"), ignore_errors=True)
    rows = map(json.loads, repo.root.with_name("rows.jsonl").read_text("utf-8").splitlines())
    tests = [
        {"vars": {"input": row["input"]}, "assert": [{"type": "contains", "value": row["target"]}]}
        for row in rows
    ]
    config = {"prompts": ["Echo: {{input}}"], "providers": ["echo"], "tests": tests}
    Repo(directory).write_file("promptfooconfig.json", config)
    # Its exit code for failed tests is 100 by default.
    variables = ["env", f"PROMPTFOO_CONFIG_DIR={directory / 'store'}", "PROMPTFOO_FAILED_TEST_EXIT_CODE=0"]
    arguments = ["eval", "--max-concurrency", 64, "--no-cache", "--no-table", "--no-progress-bar"]
    peer_value = time_command(directory, *LOOPBACK_ONLY, *variables, options.promptfoo, *arguments)
    own_value = time_caselock(repo, "run", "echo", round_count=3, prepare=lambda: delete_runs(repo))
    print_comparison("`run`, 10,000 cases", own_value, "promptfoo", peer_value, 4)
    sizes = sum_file_sizes(repo.root / "runs") / 10_000, sum_file_sizes(directory / "store") / 10_000
    print_comparison("stored for each trial", sizes[0], "promptfoo", sizes[1], 4, "B")


def benchmark_dvc():
    repo = clone_repository(prepare_workload("plain", 100_000), "clone")
    dvc_repo = Repo(repo.root.with_name("dvc"))
    for stale in (dvc_repo.root, os.environ["DVC_SITE_CACHE_DIR"]):
        shutil.rmtree(stale, ignore_errors=True)
    shutil.copytree(repo.root / "cases", dvc_repo.root / "cases")
    dvc_repo.run_git("init", "--quiet")
    time_command(dvc_repo.root, *DVC, "init")
    time_lock = partial(time_caselock, repo, "lock", "echo", prepare=lambda: delete_caches(repo))
    time_add = partial(time_command, dvc_repo.root, *DVC, "add", "cases")
    compare_in_turns("first `lock`, 100,000 cases", time_lock, "`dvc add`", time_add, 4, 1)
    edit_one_case(repo), edit_one_case(dvc_repo)
    time_status = partial(time_command, dvc_repo.root, *DVC, "status")
    time_diff = partial(time_caselock, repo, "diff", "HEAD", prepare=lambda: delete_caches(repo))
    label = "`diff`, one edit among 100,000, in a fresh clone"
    compare_in_turns(label, time_diff, "warm `dvc status`", time_status, 2, 3)


def build_version_comparison(repo):
    """A function that measures a command under this version and under 0.1.0, each in a clone of `repo`."""
    programs = CASELOCK, [options.baseline / "bin" / "caselock"]
    clones = clone_repository(repo, "clone"), clone_repository(repo, "baseline")

    def compare_versions(label, line, target, prepare=None, round_count=1, measure=time_command, unit="s"):
        """`prepare(clone, program)` is called before each round."""

        def measure_version(index):
            if prepare:
                prepare(clones[index], programs[index])
            return measure(clones[index].root, *programs[index], *line.split())

        measure_own, measure_peer = partial(measure_version, 0), partial(measure_version, 1)
        compare_in_turns(label, measure_own, "0.1.0", measure_peer, target, round_count, unit)

    return compare_versions


def benchmark_large_baseline():
    compare_versions = build_version_comparison(prepare_workload("plain", 100_000))
    label = "`check --base`, one edit among 100,000, in a fresh clone"
    compare_versions(label, "check --base HEAD", 3, lambda clone, _: edit_one_case(clone))
    compare_versions("`check`, 100,000 cases", "check", 2.5)
    compare_versions("`export`, 100,000 cases", "export ../export.jsonl --force", 2.5)
    for line in ("run echo", "rescore latest"):
        label = f"peak memory, `{line.split()[0]}` of 100,000 trials"
        compare_versions(label, line, 2, measure=measure_peak_megabytes, unit="MB")
    compare_versions("`import`, 100,000 rows", "import ../rows.jsonl --suite imported", 2.5)


def benchmark_run_baseline():
    compare_versions = build_version_comparison(prepare_workload("plain", 10_000))
    label = "`run`, 10,000 cases, in a fresh clone"
    compare_versions(label, "run echo", 1, lambda clone, _: delete_runs(clone, caches=True), 5)
    compare_versions("`run`, 10,000 cases", "run echo", 1, round_count=5)
    compare_versions("`rescore`, 10,000 trials", "rescore latest", 1, round_count=5)
    with serve_slow_model():
        compare_versions("`run`, 10,000 requests of 50 ms, 64 at once", "run model", 1)


def benchmark_small_baseline():
    example = Repo(options.keep / "example" / "dataset")
    shutil.rmtree(example.root, ignore_errors=True)
    example.root.mkdir(parents=True)
    time_command(example.root, options.baseline / "bin" / "caselock", "init", "--example")
    example.commit()
    compare_versions = build_version_comparison(example)
    compare_versions(
        "`check` on the example, in a fresh clone", "check", 3, lambda clone, _: delete_caches(clone), 7
    )
    compare_versions("`check` on the example, repeated", "check", 3, round_count=7)

    def add_run(clone, program):
        time_command(clone.root, *program, "run", "hasty")

    compare_versions("`push` of one small run", "push", 2, add_run, 7)


def benchmark_history():
    bench_history.measure_history(options.keep / "history")


def benchmark_footprint():
    repo = prepare_workload("plain", 100_000)
    for line in ("run echo --repeats 10", "rescore latest"):
        megabytes = measure_peak_megabytes(repo.root, *CASELOCK, *line.split())
        print_limit(f"peak memory, `{line.split()[0]}` of 100,000 cases, 10 repeats", megabytes, 1000, "MB")
    repo = prepare_workload("fixture", 1000, world=True, fixture_bytes=3_000_000)
    print_limit("1,000 trials over a 3 MB fixture: a trial", time_caselock(repo, "run", "payer"), 10, "ms")
    print_limit(
        "and all that they store", sum_file_sizes(repo.root / "runs", repo.root / "lockfiles") / 1e6, 5, "MB"
    )


def benchmark_viewer():
    repo = prepare_workload("plain", 100_000)
    run = repo.run_json("run", "echo")["run"]
    browser = urllib.request.build_opener(
        urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({})
    )
    with repo.start_server("view") as url:
        base = url.partition("?")[0]

        def time_request(address):
            start_time = time.perf_counter()
            with browser.open(address) as reply:
                reply.read()
            return time.perf_counter() - start_time

        # As long as a browser takes to open, or a person to click.
        time.sleep(1)
        print_limit("viewer, 100,000 trials: the list of runs", time_request(url), 1, "s")
        print_limit("the run's first page", time_request(f"{base}run/{run}"), 1, "s")
        time.sleep(1)
        print_limit(
            "the slowest of 50 trials",
            max(time_request(f"{base}run/{run}/case?id=case-{n}") for n in range(0, 100_000, 2000)),
            0.2,
            "s",
        )
        print_limit(
            "the server", sum(item.memory_info().rss for item in psutil.Process().children()) / 1e6, 300, "MB"
        )


def benchmark_cluster():
    large_repo, small_repo = prepare_workload("plain", 10_000), prepare_workload("plain", 50)
    with tempfile.TemporaryDirectory() as directory, start_dask_cluster(Path(directory)) as cluster:
        scheduler_option = ("--scheduler", cluster.address)
        one_worker_seconds, two_worker_seconds = (
            time_caselock(small_repo, "run", "busy", "--concurrency", count, *scheduler_option)
            for count in (1, 2)
        )
        print_comparison(
            "50 trials of 0.3 s CPU on two Dask workers", two_worker_seconds, "one", one_worker_seconds, 1.5
        )
        print_row(
            "`run`, 10,000 cases, through Dask",
            f"{time_caselock(large_repo, 'run', 'echo', *scheduler_option):.2f} s",
        )


#: Each section's function, and the option that it requires.
SECTIONS = {
    "pydantic_evals": (benchmark_pydantic_evals, "peers"),
    "inspect": (benchmark_inspect, "peers"),
    "promptfoo": (benchmark_promptfoo, "promptfoo"),
    "dvc": (benchmark_dvc, None),
    "run_baseline": (benchmark_run_baseline, "baseline"),
    "small_baseline": (benchmark_small_baseline, "baseline"),
    "large_baseline": (benchmark_large_baseline, "baseline"),
    "history": (benchmark_history, None),
    "footprint": (benchmark_footprint, None),
    "viewer": (benchmark_viewer, None),
    "cluster": (benchmark_cluster, None),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    for option_name in ("--peers", "--baseline", "--promptfoo"):
        parser.add_argument(option_name, type=lambda path: Path(path).absolute())
    parser.add_argument("--keep", type=Path, help="Build the repositories here, or use those built before.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.keep = (options.keep or Path(temporary_directory)).resolve()
        isolate_environment(temporary_directory)
        for name in options.sections or SECTIONS:
            run_section, required_option = SECTIONS[name]
            if not required_option or getattr(options, required_option):
                print(f"\n{name}", flush=True)
                run_section()
    sys.exit(f"Targets missed: {'; '.join(missed_targets)}" if missed_targets else 0)
