import json
import re

import pytest

from caselock.dataset.twins import compute_twin_key
from caselock.storage.case_records import build_record
from caselock.storage.project import Project
from caselock.validation.leaks import index
from caselock.validation.leaks.search import find_matches
from validation import public_rewordings as public

PROBLEM = "A baker packs 48 rolls into boxes of 6 and sells each box for $9. How much does the baker earn?"
REWORDED = "Each box holds 6 rolls and is sold for $9. What are a baker's earnings after packing 48 rolls?"
OTHERS = ["Name the capital of Peru.", "我的快递到哪里了？", "Cancel my order", "Track my order"]


def build_case(name, message, split=None, **fields):
    document = {"id": name, "family_id": name, "input": {"message": message}, **fields}
    return build_record(document | ({"split": split} if split else {}))


def search_matches(*cases, **options):
    others = [build_case(f"other{n}", text, "validation") for n, text in enumerate(OTHERS)]
    matches = find_matches([*cases, *others], {"sha256:1": REWORDED}.get, **options)
    return [(match.kind, *(member.id for member in match.cases)) for match in matches]


@pytest.mark.parametrize(
    ("message", "other_message", "kind"),
    [
        (PROBLEM, PROBLEM, "duplicate"),
        ("退掉 A1042，299 元", "退掉 B7，15 元", "twin"),
        (PROBLEM, REWORDED, "look-alike"),
        (PROBLEM, {"$file": "sha256:1"}, "look-alike"),
        (
            "耳机左边没有声音，我想退货，运费谁承担？",
            "我买的耳机左边没声音了，退货的话运费由谁来承担",
            "look-alike",
        ),
        ("What causes the tides of oceans?", "Explain why an ocean has a high tide.", "look-alike"),
        ("Как вернуть деньги за сломанные наушники?", "Наушники сломаны, хочу вернуть деньги", "look-alike"),
    ],
)
def test_each_kind_needs_another_family_and_the_same_world(message, other_message, kind):
    first = build_case("a", message, "dev", initial={"approved": True})
    assert search_matches(first, build_case("b", other_message, "test", initial={"approved": True})) == [
        (kind, "a", "b")
    ]
    assert search_matches(first, build_case("b", other_message, "test", initial={"approved": False})) == []
    assert (
        search_matches(
            first, build_case("b", other_message, "dev", initial={"approved": True}, family_id="a")
        )
        == []
    )


@pytest.mark.parametrize(
    ("message", "template"),
    [
        ("Book a table for 4 near the harbor", "Near the harbor, please reserve a table for {}"),
        ("帮我找一家评分4分的酒店", "有没有酒店的评分是{}分？"),
    ],
)
def test_another_number_makes_a_short_request_another_request(message, template):
    first = build_case("a", message, "dev")
    assert search_matches(first, build_case("b", template.format(4), "test")) == [("look-alike", "a", "b")]
    assert search_matches(first, build_case("b", template.format(5), "test")) == []


def test_a_long_problem_with_other_numbers_is_still_a_match():
    variant = PROBLEM.replace("48", "54").replace("baker", "cook")
    assert search_matches(build_case("a", PROBLEM, "dev"), build_case("b", variant, "test")) == [
        ("look-alike", "a", "b")
    ]


@pytest.mark.parametrize("other_count", [0, 200])
def test_one_shared_word_is_not_a_match_in_a_world_of_two_cases(other_count):
    cases = [
        build_case("a", "Cancel my order because the parcel is late", "dev", initial={"open": True}),
        build_case("b", "Change the delivery address on my order", "test", initial={"open": True}),
        *(build_case(f"other{n}", chr(0x4E10 + n)) for n in range(other_count)),
    ]
    assert find_matches(cases, {}.get, focus={"a"}) == []


def test_a_large_family_does_not_hide_its_leaked_member():
    variants = [build_case(f"a{n}", f"{PROBLEM} {'Be brief. ' * n}", "dev", family_id="a") for n in range(30)]
    assert any("b" in match for match in search_matches(*variants, build_case("b", REWORDED, "test")))


def test_a_shared_preamble_is_not_a_match():
    preamble = "Read the request slowly, follow the shop's rules, never invent facts and answer in 20 words. "
    cases = [
        build_case(str(n), preamble + text, ("dev", "test")[n % 2])
        for n, text in enumerate([*OTHERS[:3], PROBLEM])
    ]
    assert find_matches(cases, {}.get) == []


def test_cases_without_any_feature_match_nothing():
    assert find_matches([build_case("a", "!"), build_case("b", "🙂", initial={"x": 1})], {}.get) == []


def test_retired_and_wordless_cases_match_nothing():
    assert (
        search_matches(
            build_case("a", PROBLEM),
            build_case("b", PROBLEM, status="retired"),
            build_case("c", ""),
            build_case("d", "🙂"),
        )
        == []
    )


def test_a_large_family_does_not_displace_a_rewording_from_the_candidates():
    relatives = [build_case(f"a{n}", f"{PROBLEM} {'ha' * n}", "dev", family_id="a") for n in range(1, 90)]
    matches = search_matches(*relatives, build_case("b", REWORDED, "test"), focus={"a1"})
    assert matches == [("look-alike", "a1", "b")]


def test_han_characters_are_indexed_as_if_each_stood_alone():
    text = "我要退3件，订单a-17的两个耳机。ｏｋ吗"
    cases = [build_case("a", text), build_case("b", re.sub("[\u4e00-\u9fff]", r" \g<0> ", text))]
    features, spaced_features = index.load_leak_index(cases, {}.get, None).features.reshape(2, -1).tolist()
    assert features == spaced_features
    number_codes = [code for code in features if code >> index.HASH_BITS == index.NUMBER_FEATURE]
    assert len(number_codes) == len(["3", "两"])


def test_the_index_has_the_twin_keys_that_import_computes():
    messages = ["", "?", "退掉 A1042，二十元", PROBLEM, PROBLEM * 300, {"$file": "sha256:1"}]
    fields = [{}, {"initial": {"note": PROBLEM}, "oracle": {"paid": 1}}, {"user": ["Two, please"]}]
    cases = [build_case("a", message, **item) for message in messages for item in fields]
    twin_hashes = index.load_leak_index(cases, {"sha256:1": REWORDED}.get, None).twin_hashes
    assert [value.tobytes().hex() for value in twin_hashes] == list(map(compute_twin_key, cases))


def test_a_cached_index_reads_only_new_cases_and_is_rebuilt_if_corrupted(repo, monkeypatch):
    monkeypatch.setattr(index, "MAX_UNSAVED_CASES", 0)
    project = Project(repo.root)
    old = [build_case("a", PROBLEM, "dev"), build_case("x", "Hello there"), build_case("y", "Hello there")]
    search_matches(*old, project=project)
    indexed_ids, digest_masked_task = [], index.digest_masked_task
    monkeypatch.setattr(
        index,
        "digest_masked_task",
        lambda case, task: indexed_ids.append(case.id) or digest_masked_task(case, task),
    )
    new = build_case("0", REWORDED, "test")
    assert search_matches(*old, new, project=project, focus={"0"}) == [("look-alike", "0", "a")]
    assert indexed_ids == ["0"]
    (file,) = project.cache_directory.iterdir()
    file.write_bytes(file.read_bytes()[:500])
    assert search_matches(*old, new, project=project) == [("duplicate", "x", "y"), ("look-alike", "0", "a")]


@pytest.mark.parametrize(
    ("load_rows", "min_recall", "min_precision"),
    [
        (public.load_gsm8k, 0.96, 0.99),
        (public.load_mmlu_algebra, 0.85, 0.85),
        (public.load_mmlu_pro_held_out, 0.8, 0.95),
        (public.load_acebench, 0.97, 0.99),
        (public.load_crosswoz_groups, 0.7, 0.85),
    ],
)
def test_public_rewordings_are_found(shared_data, load_rows, min_recall, min_precision):
    rows = load_rows(shared_data)
    recall, precision = public.measure_recall_and_precision(rows)
    assert recall >= min_recall
    assert precision >= min_precision
    assert min(public.measure_recall_and_precision(*public.sample_small_datasets(rows, 20))) >= 0.8


def test_a_focused_search_gives_the_scores_of_the_full_search(shared_data):
    cases = public.build_cases(public.load_mmlu_pro_tuning(shared_data))
    for match in find_matches(cases, {}.get)[::10]:
        assert match in find_matches(cases, {}.get, focus={case.id for case in match.cases})


def test_a_preamble_in_some_cases_is_not_a_match(shared_data):
    preambles = ["You help a librarian. Never invent facts, cite an encyclopedia, and use 30 words. ", "", ""]
    questions = public.load_natural_questions(shared_data)[:21]
    rows = [(index, preambles[index % 3] + question) for index, question in questions]
    pairs = public.find_matched_pairs(rows, include_weak=True)
    assert [pair for pair in pairs if any(preambles[index % 3] for index in pair)] == []


@pytest.mark.parametrize(("word", "match_count"), [("first", 0), ("presbyopia", 1)])
def test_one_shared_word_is_a_match_only_if_it_is_long(word, match_count):
    cases = [
        build_case("a", f"Which symptoms does the {word} stage bring?", "dev"),
        build_case("b", f"List the early signs of {word} illness", "test"),
    ]
    others = [build_case(f"other{n}", chr(0x4E10 + n)) for n in range(30)]
    assert len(find_matches([*cases, *others], {}.get, focus={"a"})) == match_count


def test_telecom_tasks_differ_by_their_worlds(shared_data):
    tasks = json.loads((shared_data / "tau2-bench/telecom/tasks.json").read_text("utf-8"))
    cases = [
        build_case(task["id"], task["ticket"], ("dev", "test")[n % 2], initial=task["initial_state"])
        for n, task in enumerate(tasks)
    ]
    assert len(cases) == 114
    assert find_matches(cases, {}.get) == []
