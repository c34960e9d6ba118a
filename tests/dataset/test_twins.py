import random
import re

import pytest

from caselock.dataset.twins import compute_twin_key, mask_text
from caselock.storage.case_records import build_record


def compute_key(message, **fields):
    document = {"id": "a", "family_id": "a", "input": {"message": message}, **fields}
    return compute_twin_key(build_record(document))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("退掉 A1042，退 299 元", "退掉B77,退三百五十元。"),
        ("退掉Ａ１０４２", "退掉 #20240101-7"),
        ("Refund $1,299.50 to mia_li_3668", "refund 20 to ann@example.com."),
        ("Book three seats on 2026-01-02", "Book twenty five seats on 2027-11-30"),
    ],
)
def test_ids_and_amounts_are_masked(first, second):
    assert compute_key(first) == compute_key(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("退掉 A1042", "查询 A1042"),
        ("What is 3 + 4?", "What is 3 - 4?"),
        ("Refund A1", "Do not refund A1"),
        ("Верните заказ 12", "Отмените заказ 12"),
    ],
)
def test_words_and_operators_are_kept(first, second):
    assert compute_key(first) != compute_key(second)


def test_ids_used_as_keys_are_masked_whatever_their_order():
    first = {"A1": {"state": "paid", "minor": 100}, "A2": {"state": "shipped", "minor": 5}}
    second = {"B9": {"state": "paid", "minor": 7}, "B3": {"state": "shipped", "minor": 1}}
    assert compute_key("退掉 A1", initial=first) == compute_key("退掉 B9", initial=second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"approved": True}, {"approved": False}),
        ({"balance": 0}, {"balance": 100}),
        ({"$file": "sha256:01"}, {"$file": "sha256:02"}),
    ],
)
def test_equal_messages_with_different_initial_states_are_not_twins(first, second):
    assert compute_key("退掉 A1", initial=first) != compute_key("退掉 A1", initial=second)


def test_an_amount_that_changes_the_outcome_changes_the_key():
    paid = compute_key("退掉 A1", initial={"balance": 500}, oracle={"refund_minor": 299})
    assert paid == compute_key("退掉 A2", initial={"balance": 900}, oracle={"refund_minor": 450})
    assert paid != compute_key("退掉 A1", initial={"balance": 5}, oracle={"refund_minor": 0})


def test_a_text_is_masked_as_if_each_token_stood_alone():
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices("退款一〇㐀,。あéab12-", k=generator.randrange(12)))
        assert mask_text(text) == mask_text(re.sub("[\u4e00-\u9fff]", r" \g<0> ", text))
    assert mask_text("退款三十元，订单A1。") == "退 款 # 元 订 单 #"
