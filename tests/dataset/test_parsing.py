"""Parsing creates no `Case` instance, and builds only the models of the checks that it meets."""

import json
import random
import subprocess
import sys

import pytest
from pydantic import ValidationError

from caselock.dataset.case import Case
from caselock.dataset.parsing import convert_validation_error, parse_cases, validate_case
from caselock.storage.case_records import build_record

VALUES = [
    *(None, True, False, 0, 1, 1.0, 2.5, "", " a", "dev", "active", [], ["a"], {}, {"a": "b"}, {"a": ["b"]}),
    *({"checks": []}, {"checks": [{"type": "equals", "value": 1.0, "negate": False}]}, {"messages": 1}),
    *({"brief": "a", "max_turns": 10}, {"kind": ""}, {"folder": "a", "setup": "a b"}, [{"say": "a"}]),
]


@pytest.mark.parametrize("key", [*Case.model_json_schema()["properties"], "schema_", "tgas"])
def test_validation_agrees_with_the_model(key):
    for value in VALUES:
        document = {"id": "a", "family_id": "a", "input": {}, key: value}
        try:
            expected = build_record(Case.model_validate(document).dump_non_defaults())
        except ValidationError as error:
            expected = list(convert_validation_error(error, document, Case))
        assert validate_case(document) == expected


def test_each_file_gets_its_own_result_among_invalid_files():
    generator, files, expected_results = random.Random(0), [], []
    for index in range(100):
        valid_text = json.dumps({"id": str(index), "family_id": "a", "input": {"amount": 7}})
        choices = [
            (valid_text, str(index)),
            (valid_text.replace(": 7", ": 1e999"), (str(index), "invalid-value")),
            (valid_text.replace('"family_id": "a", ', ""), (str(index), "missing-key")),
            ("{", (str(index), "invalid-json")),
        ]
        text, expected = generator.choice(choices)
        files.append((str(index), text.encode()))
        expected_results.append(expected)
    assert expected_results == [
        (result[0].path, result[0].code) if isinstance(result, list) else result.id
        for result in parse_cases(files)
    ]


def test_only_the_checks_in_use_are_imported():
    code = (
        "import sys; from caselock.dataset.parsing import validate_case\n"
        "oracle = {'checks': [{'type': 'contains', 'value': 'a'}]}\n"
        "assert validate_case({'id': 'a', 'family_id': 'a', 'input': {}, 'oracle': oracle}).check_types\n"
        "assert 'caselock.checks.text' in sys.modules and 'caselock.checks.patch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
