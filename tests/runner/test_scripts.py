import itertools

from msgspec.structs import replace

from caselock.dataset.loading import load_dataset
from caselock.runner import execution_config
from caselock.runner.execution_config import ExecutionConfig, Script, execute_steps
from caselock.storage.outputs import decode_trial
from caselock.storage.project import Project
from caselock.storage.trees import WorkingTree

HISTORY = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "Hello"}]
TASKS = [
    {"input": {"message": "退款"}},
    {"input": {"messages": HISTORY, "message": "again"}},
    {"input": {"messages": HISTORY[:1]}},
    {"input": {"order": {"id": 7}}},
    {"input": {"message": {"$file": "tools/message.txt"}}},
    {"input": {"message": "a", "tools": [{"name": "pay", "parameters": {}, "result": 1}]}},
    {"input": {"message": "a"}, "user": ["b"]},
    {"input": {"message": "a"}, "initial": {"paid": []}},
]
STEPS = [[], [{"say": ""}], [{"say": "好的"}], [{"say": "a"}, {"say": "b"}], [{"call": "pay"}]]


def test_a_script_gives_the_same_trial_with_and_without_a_worker(repo, monkeypatch):
    repo.write_file("tools/message.txt", "from a file")
    for index, task in enumerate(TASKS):
        repo.write_case(f"case-{index}", **task)
    dataset = load_dataset(WorkingTree(project := Project(repo.root)))
    config = ExecutionConfig(project, None, {}, dataset.config.run.limits, dataset.files.contents)
    scripts = [Script(case, *steps) for case, steps in itertools.product(dataset.cases, enumerate(STEPS))]

    def execute_scripts():
        trials = map(decode_trial, execute_steps(config, scripts, 2))
        return {(trial.case, trial.repeat): trial for trial in trials}

    def remove_times(trials):
        return {key: replace(trial, started=None, seconds=None) for key, trial in trials.items()}

    trials = execute_scripts()
    assert sum(trial.started is None for trial in trials.values()) == 4 * 3
    monkeypatch.setattr(execution_config, "_build_answer_trial", lambda *_: None)
    assert remove_times(trials) == remove_times(execute_scripts())
