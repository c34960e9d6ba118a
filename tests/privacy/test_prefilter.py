import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from caselock.domain.config import PrivacyConfig
from caselock.privacy import patterns
from caselock.privacy.prefilter import compile_prefilter
from caselock.privacy.redactor import Redactor
from caselock.privacy.secrets import SecretScanner

LABEL_MATCHER = patterns.LabelMatcher({})


@pytest.mark.parametrize(
    ("pattern", "regex"),
    [
        (patterns._KEY_PATTERN, patterns._KEY_PREFILTER_REGEX),
        (patterns._EMAIL_PATTERN, "@|%40"),
        (patterns._PERSONAL_NUMBER_PATTERN, patterns._NUMBER_PREFILTER_REGEX),
        *(
            (re.compile(LABEL_MATCHER._text_regexes[kind], re.ASCII), LABEL_MATCHER._prefilter_regexes[kind])
            for kind in (patterns.PHONE, patterns.NAME)
        ),
    ],
    ids=["key", "e-mail", "number", "phone label", "name label"],
)
@settings(max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_prefilter_accepts_every_text_that_its_pattern_matches(pattern, regex, data):
    text = data.draw(st.from_regex(pattern))
    assert compile_prefilter(regex)(text)
    assert LABEL_MATCHER.may_contain_span(text)


def test_a_lone_surrogate_does_not_hide_personal_data():
    matches = Redactor(PrivacyConfig(), {}).find_pii(["\ud83d ann@example.com", "\ud83d my name is Ann Lee"])
    assert [match.kind for match in matches] == ["e-mail", "name"]


def test_invalid_utf8_does_not_hide_a_key():
    assert SecretScanner({}).find_secret(b"\xff\xe4sk-" + b"a1" * 15) == "an API key"


def test_a_configured_label_may_contain_regex_metacharacters():
    redactor = Redactor(PrivacyConfig(fields={"vip(#)&~<no>": "phone"}), {})
    assert [match.kind for match in redactor.find_pii("VIP(#)&~<no>: 5550123")] == ["phone"]
