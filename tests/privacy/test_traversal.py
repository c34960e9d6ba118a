import json

from hypothesis import given, settings
from hypothesis import strategies as st

from caselock.privacy.patterns import LabelMatcher
from caselock.privacy.traversal import TextCollector, TextMapper

LABEL_MATCHER = LabelMatcher({})
KEYS = st.sampled_from(["name", "first_name", "user", "phone", "address", "city", "order_id", "id", "note"])
LEAVES = st.sampled_from(["Ann Lee", "", "[draft", " {} ", 7, 13812345678, 1e10, 1.5, True, None])
VALUES = st.recursive(
    LEAVES,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values) | values.map(json.dumps),
    max_leaves=12,
)


@settings(max_examples=300, deadline=None)
@given(VALUES)
def test_the_collector_and_the_mapper_visit_the_same_texts(value):
    visited = set()

    def record_text(text, kind, _):
        visited.add((text, kind))
        return text

    assert TextMapper(LABEL_MATCHER, record_text).map_node(value) == value
    texts = TextCollector(LABEL_MATCHER, value)
    assert texts.labeled_texts | {(text, None) for text in texts.unlabeled_texts} == visited
