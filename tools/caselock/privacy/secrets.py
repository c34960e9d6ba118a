"""Detecting credentials, and fingerprinting environment variables without storing one."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import takewhile
from operator import eq
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from caselock.domain.digests import compute_digest, digest_bytes, shorten_digest

_MIN_REDACTED_LENGTH = 6
_MIN_DISTINCTIVE_LENGTH = 8
#: The shortest prefix or suffix of a secret that is redacted in a truncated message.
_MIN_FRAGMENT_LENGTH = 12
#: Defaults of local servers and test setups. They protect nothing, and they occur in ordinary text.
_DEFAULT_PASSWORD = re.compile(
    r"password|secret|postgres|testing|example|changeme|placeholder|unused|ollama|123456(?:78?)?", re.I
)
_PLACEHOLDER = "[credentials]"

# Every pattern starts with literal text, which Python's engine finds quickly in megabytes of transcripts.
KEY_PATTERNS = {
    "an API key": rb"sk-(?<![A-Za-z0-9]sk-)(?=[\w-]*\d)[\w-]{20,}",
    "an AWS access key": rb"AKIA[0-9A-Z]{16}\b",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36,}",
    "a fine-grained GitHub token": rb"github_pat_\w{40,}",
    "a GitLab token": rb"glpat-[\w-]{20,}",
    "a Google API key": rb"AIza[\w-]{35}",
    "a Hugging Face token": rb"hf_[A-Za-z0-9]{34,}",
    "a Slack token": rb"xox[abprs]-[A-Za-z0-9-]{20,}",
    "a Stripe key": rb"k_live_(?<=[sr]k_live_)[A-Za-z0-9]{20,}",
    "an Alibaba Cloud access key": rb"LTAI[A-Za-z0-9]{12,20}\b",
    "a Tencent Cloud secret id": rb"AKID[A-Za-z0-9]{32}\b",
    "a JSON web token": rb"eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]{8,}",
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY-----",
}
KEY_PATTERN = re.compile(
    # A private key continues after the header that identifies it.
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:[A-Za-z0-9+/=\s\\:,]|-(?!----))*(?:-----END [A-Z ]*-----)?|"
    + b"|".join(KEY_PATTERNS.values()).decode(),
    re.ASCII,
)

# The password of a URL or a connection string, a token in place of a URL's user, and a key in a query.
_EMBEDDED_CREDENTIAL = re.compile(
    r"""://[^\s/@:]*:(?P<password>[^\s/]+)@
    | ://(?P<token>[\w.%-]{20,})@
    | (?:^|[?&;\s])(?:[\w-]*(?:password|passwd|secret|[_-]token|(?:api|access|account)[_-]?key)|pwd)
      =(?P<parameter>'[^']+'|[^\s&;'"]+)
    | [?&](?:key|token|sig|signature)=(?P<query>[^\s&;'"]{8,})""",
    re.VERBOSE | re.IGNORECASE,
)
# The next three patterns match upper-case names whose words are separated by underscores.
_CREDENTIAL_NAME = re.compile(
    r"""(?:PASSWORD|PASSWD|PASSPHRASE|SECRET|CREDENTIAL|APIKEY|AUTHORIZATION)S?(?:_|$)
    | (?:^|_)(?:API|ACCESS|APP|PRIVATE|SIGNING|ENCRYPTION|MASTER|LICENSE|AUTH)_(?:KEY|TOKEN)S?(?:_|$)
    | (?:^|_)(?:DB|DATABASE|PG|POSTGRES|MYSQL|MONGO|REDIS|SMTP|E?MAIL|FTP|SSH|PROXY|ADMIN|ROOT|USER)
      _?PASS(?:_|$)
    | (?:TOKEN|_PWD)(?:_\d+)?$""",
    re.VERBOSE,
)
_AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:KEYS?|TOKENS?|PASS|PW|AUTH|PAT|COOKIE|BEARER|AK|SK)(?:_|$)|_PWD_")
_SETTING_NAME = re.compile(
    r"""_(?:FILE|PATH|DIR|SOCK|URL|URI|HOST|ENDPOINT|NAME|USER|USERNAME|ENV|MODE|TYPE|METHOD|PROVIDER|MODEL
         |FIELD|PREFIX|VERSION|ALGORITHM|LENGTH|LIMIT|TTL|TIMEOUT|ENABLED|REQUIRED)(?:_\d+)?$
    | (?:^|_)(?:PARTITION|CACHE|SORT|SHARD|ROUTING|GROUP|FOREIGN|IDEMPOTENCY|OBJECT|PROMPT|PUBLIC
               |EOS|BOS|PAD|STOP|MAX|MIN|PER)_(?:KEY|TOKEN)S?(?:_|$)""",
    re.VERBOSE,
)
_SWITCH_OR_PATH = re.compile(
    r"true|false|yes|no|on|off|none|null|[\d.]{0,3}|(?:~|\.{0,2})/[\w./ -]+\.\w+", re.I
)
# A number, or up to three words such as amount_minor, orderId or v2, or a comma-separated list of these.
_WORD = r"(?:(?:[A-Z]?[a-z]{1,14})(?:[A-Z][a-z]{1,12}){0,2}|[A-Z]{1,12}|[^\x00-\x7f]{1,12})\d{0,2}"
_IDENTIFIER = re.compile(rf"[\d.]{{1,10}}|{_WORD}(?:[_.:/ -](?:{_WORD}|\d{{1,4}})){{0,2}}")

#: Fingerprints by name; None if the variable was unset. `PREFIX*` stands for every name with that prefix.
Variables = dict[str, str | None]

#: The fingerprint of any credential, so that rotating a key changes nothing and no hash of it is published.
SECRET = "secret"
_DIGEST_LENGTH = 16


def is_secret(name: str, value: str) -> bool:
    """Whether the value of the environment variable `name` is, or contains, a credential.

    A URL with a password contains one. To keep its host, pass it through `remove_url_credentials` first.
    """
    return any(_extract_credentials(name, value))


def remove_url_credentials(text: str) -> str:
    """`text` with the passwords and keys of its URLs and connection strings replaced by a placeholder."""
    for start, end in reversed(list(_find_embedded_credentials(text))):
        text = text[:start] + _PLACEHOLDER + text[end:]
    return text


def _find_embedded_credentials(text: str) -> Iterator[tuple[int, int]]:
    for match in _EMBEDDED_CREDENTIAL.finditer(text):
        if match[match.lastgroup or 0] != _PLACEHOLDER:
            yield match.span(match.lastgroup or 0)


def _is_credential(name: str, value: str) -> bool:
    """Whether the whole of `value` is a credential, going by `name` and, if that is ambiguous, by `value`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d+$)|[.-]", "_", name).upper()
    if "WEBHOOK" in name and "://" in value:
        # The path of a chat service's webhook is its key.
        return bool(re.search(r"[/=](?=[A-Za-z-]*\d)[\w-]{20,}", value))
    if _SETTING_NAME.search(name) or _SWITCH_OR_PATH.fullmatch(value):
        return False
    if _CREDENTIAL_NAME.search(name):
        return True
    is_setting = "://" in value or all(_IDENTIFIER.fullmatch(item.strip()) for item in value.split(","))
    return bool(_AMBIGUOUS_NAME.search(name)) and len(value) >= _MIN_DISTINCTIVE_LENGTH and not is_setting


# A scanner is built for each pinned suite, from the same environment.
@lru_cache(maxsize=1024)
def _extract_credentials(name: str, value: str) -> tuple[str, ...]:
    return tuple(_iter_credentials(name, value))


def _iter_credentials(name: str, value: str) -> Iterator[str]:
    """The parts of `value` that are credentials. The host and the user of a URL are not among them."""
    if _is_credential(name, value):
        yield value.strip()
        items = map(str.strip, value.removeprefix("Bearer ").split(","))
        yield from (item for item in items if '"' not in item and _is_distinctive(item))
    for start, end in _find_embedded_credentials(value):
        password = value[start:end].strip("'")
        yield password if len(password) >= _MIN_REDACTED_LENGTH else value[max(start - 1, 0) : end + 1]
    yield from KEY_PATTERN.findall(value)


def _is_distinctive(value: str) -> bool:
    """Whether `value` is unlikely to occur by coincidence, as a word or a number can."""
    is_word = value.isalpha() and len(value) < 16
    return len(value) >= _MIN_DISTINCTIVE_LENGTH and not value.isdigit() and not is_word


def _list_encodings(value: str) -> list[str]:
    """`value` as it is, and as a URL, JSON text and Python's `repr` write it."""
    escaped = [json.dumps(value, ensure_ascii=False), json.dumps(value), repr(value)]
    return [value, quote(value, safe="", errors="replace"), unquote(value), *(text[1:-1] for text in escaped)]


class _Secret(NamedTuple):
    name: str
    placeholder: str
    #: The value as it occurs inside stored JSON.
    json_bytes: bytes
    is_distinctive: bool


class SecretScanner:
    """Finds, redacts and restores the credentials of an environment.

    `key_names` are variables that the configuration sends as keys, whatever they are called.
    """

    def __init__(self, environment: Mapping[str, str], key_names: Collection[str] = ()) -> None:
        self._by_value: dict[str, _Secret] = {}
        for name, raw_value in sorted(environment.items()):
            value = raw_value.encode(errors="replace").decode()
            credentials = list(_extract_credentials(name, value))
            if not credentials and name in key_names and _is_distinctive(value):
                credentials = [value]
            encodings = [
                (encoding, _is_distinctive(credential))
                for credential in credentials
                if len(credential) >= _MIN_REDACTED_LENGTH and not _DEFAULT_PASSWORD.fullmatch(credential)
                for encoding in _list_encodings(credential)
            ]
            # Each encoding has its own placeholder, so that restoring it is exact.
            for number, (text, is_distinctive) in enumerate(encodings, 1):
                placeholder = f"[{name}]" if number == 1 else f"[{name}:{number}]"
                secret = _Secret(name, placeholder, msgspec.json.encode(text)[1:-1], is_distinctive)
                self._by_value.setdefault(text, secret)
        self.has_values = bool(self._by_value)
        self._encoded_values = {
            (value, secret.name)
            for text, secret in self._by_value.items()
            for value in (secret.json_bytes, text.encode())
        }
        patterns = [
            re.escape(text) if secret.is_distinctive else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
            for text, secret in sorted(self._by_value.items(), key=lambda item: -len(item[0]))
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)", re.ASCII)

    def list_values(self) -> list[str]:
        """The distinctive values."""
        return [text for text, secret in self._by_value.items() if secret.is_distinctive]

    def find_secret(self, data: bytes) -> str | None:
        """Describe a distinctive value or a well-known key in `data`, without repeating it."""
        for text, secret in self._by_value.items():
            if secret.is_distinctive and (secret.json_bytes in data or text.encode() in data):
                return f"the value of {secret.name}"
        if not _compile_key_prefilter()(data):
            return None
        return next((kind for kind, pattern in KEY_PATTERNS.items() if re.search(pattern, data)), None)

    def find_names(self, *buffers: bytes) -> set[str]:
        """The variables whose values occur in any of `buffers`, which hold JSON or plain text."""
        # `find` is three times as fast as `in` on short bytes.
        return {name for value, name in self._encoded_values for data in buffers if data.find(value) >= 0}

    def redact_text(self, text: str, names: Collection[str] | None = None) -> str:
        """Replace the values of the variables in `names`, by default all. `restore_text` reverses this."""

        def get_placeholder(match: re.Match[str]) -> str:
            secret = self._by_value[match[0]]
            return secret.placeholder if names is None or secret.name in names else match[0]

        return self._pattern.sub(get_placeholder, text)

    def restore_text(self, text: str, names: Collection[str]) -> str:
        for value, secret in self._by_value.items():
            if secret.name in names:
                text = text.replace(secret.placeholder, value)
        return text

    def restore_json(self, data: bytes) -> bytes:
        """Reverse `redact_text` on JSON text, for every variable."""
        for value, secret in self._by_value.items():
            data = data.replace(secret.placeholder.encode(), value.encode())
        return data

    def redact_message(self, text: str) -> str:
        """Redact `text` that no grader reads, irreversibly.

        This also covers truncated values, and keys and URL credentials that are not in the environment.
        """
        text = self.redact_text(text)
        for value, secret in self._by_value.items():
            if len(value) > _MIN_FRAGMENT_LENGTH and secret.is_distinctive and "://" not in value:
                text = _replace_prefixes(text, value, secret.placeholder)
                if value[-_MIN_FRAGMENT_LENGTH:] in text:
                    text = _replace_prefixes(text[::-1], value[::-1], secret.placeholder[::-1])[::-1]
        text = KEY_PATTERN.sub(_PLACEHOLDER, text)
        return remove_url_credentials(text) if "://" in text or "=" in text else text


@cache
def _compile_key_prefilter() -> Callable[[bytes], bool]:
    # Workers import this module, and must not import pydantic.
    from caselock.privacy.prefilter import compile_prefilter, relax_regex

    return compile_prefilter(f"(?-u:{relax_regex(KEY_PATTERN.pattern)})")


def _replace_prefixes(text: str, value: str, placeholder: str) -> str:
    """Replace each prefix of `value` that has at least `_MIN_FRAGMENT_LENGTH` characters."""
    first, *rest = text.split(value[:_MIN_FRAGMENT_LENGTH])
    remainder = value[_MIN_FRAGMENT_LENGTH:]
    tails = (piece[sum(takewhile(bool, map(eq, piece, remainder))) :] for piece in rest)
    return placeholder.join([first, *tails])


def compute_fingerprint(name: str, environment: Mapping[str, str]) -> str | None:
    if name.endswith("*"):
        matches = compute_fingerprints((key for key in environment if key.startswith(name[:-1])), environment)
        return shorten_digest(compute_digest(matches), _DIGEST_LENGTH) if matches else None
    if name not in environment:
        return None
    value = remove_url_credentials(environment[name])
    if is_secret(name, value):
        return SECRET
    return shorten_digest(digest_bytes(value.encode(errors="surrogateescape")), _DIGEST_LENGTH)


def compute_fingerprints(names: Iterable[str], environment: Mapping[str, str]) -> Variables:
    return {name: compute_fingerprint(name, environment) for name in names}


def remove_secrets(variables: Variables) -> Variables:
    """For a command that calls no agent, and so may run without its keys."""
    return {name: fingerprint for name, fingerprint in variables.items() if fingerprint != SECRET}


def find_differing_variables(first: Variables, second: Variables) -> list[str]:
    """The names that both recorded, with different fingerprints."""
    return sorted(name for name in first.keys() & second.keys() if first[name] != second[name])


def find_changed_variables(recorded: Variables, environment: Mapping[str, str]) -> list[str]:
    return find_differing_variables(recorded, compute_fingerprints(recorded, environment))


def describe_fingerprint(fingerprint: str | None) -> str:
    if fingerprint is None:
        return "unset"
    return "a secret" if fingerprint == SECRET else f"value {shorten_digest(fingerprint, 8)}"
