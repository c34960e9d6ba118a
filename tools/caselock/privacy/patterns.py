"""Detecting personal data by its format, or by its label: a field name or the words that precede it."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

lazy import phonenumbers

from caselock.privacy.prefilter import compile_prefilter, relax_regex
from caselock.privacy.secrets import KEY_PATTERN

EMAIL, PHONE, ID_NUMBER, CARD, KEY = "e-mail", "phone", "id number", "card", "key"
NAME, ADDRESS = "name", "address"
NUMERIC_KINDS = (PHONE, ID_NUMBER, CARD)
_MAX_CACHED_KEYS = 4096

# A one-to-one mapping, so that an offset in the normalized text is valid in the original.
_HALF_WIDTH_CHARS = (
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
    | dict.fromkeys("\u3000\u00a0\u2009\u202f", " ")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
)
_FULL_WIDTH_PATTERN = re.compile(f"[{''.join(_HALF_WIDTH_CHARS)}]")

_EMAIL_PATTERN = re.compile(
    r"(?<![A-Za-z0-9À-ɏ])[A-Za-z0-9À-ɏ][A-Za-z0-9À-ɏ._+'-]{0,63}(?:@|%40)(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}"
)
_KEY_PATTERN = re.compile(
    r"(?:(?<=[Bb]earer )|(?<=Basic ))(?=[A-Za-z]*[\d._=+/-]|\S{24})[\w.~+/=-]{12,}(?<!\.)"
    r"|(?<=://)[^\s/@:]{0,99}:[^\s/@]{1,200}(?=@)"
    f"|{KEY_PATTERN.pattern}",
    re.ASCII,
)
_PERSONAL_NUMBER_PATTERN = re.compile(
    r"""(?=[\d(+])(?<!\d)(?<!\b0\.)(?:
      (?P<id>(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|[78][1-3])\d{4}[ -]?
             (?:19|20)\d\d[ -]?(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])[ -]?\d{3}[\dXx])
    | (?P<card>62\d\d(?:[ -]?\d{4}){3}(?:[ -]?\d{3}|\d{1,2})?
             | (?:4\d{3}|5[1-5]\d\d|2[2-7]\d\d|35\d\d|6011|65\d\d)(?:[ -]?\d{4}){3}
             | 3[47]\d\d[ -]?\d{6}[ -]?\d{5})
    | (?P<phone>(?:(?:\+|00)?86[ -]?)?1[3-9]\d[ .-]?\d{4}[ .-]?\d{4}      # Chinese mobile
             | \(?0\d{2,3}(?:\)[ -]?|[ -])[2-9]\d{2,3}[ -]?\d{4}          # with an area code
             | (?:\([2-9]\d\d\)\ ?\d{3}[ .-]?|[2-9]\d\d[.-]\d{3}[.-])\d{4}  # North American
             | 07\d{3}\ \d{6} | 0\d(?:[ .]\d\d){4})                       # British mobile, French
    | (?P<international>(?:\+|00(?=\d{1,3}[ -]))[1-9](?:[ .()-]{0,2}\d){6,17})
    )(?!\d|\.\d\d?\b)""",
    re.VERBOSE | re.ASCII,
)
_KEY_PREFILTER_REGEX = f"[Bb]earer |Basic |://|(?-u:{relax_regex(KEY_PATTERN.pattern)})"
_NUMBER_PREFILTER_REGEX = "[0-9](?:[ .()-]{0,2}[0-9]){6}"

#: A field that holds order numbers or amounts, which may happen to look like something personal.
NON_PERSONAL = "ordinary"

_PERSON_ROLE_REGEX = (
    "customer|user|client|contact|recipient|receiver|consignee|sender|buyer|owner|holder|cardholder|"
    "passenger|patient|guest|member|employee|payee|payer|person|profile|shipping|billing"
)
# In each label, `_` stands for a space, a hyphen, an underscore or nothing.
_LABEL_REGEXES = {
    PHONE: "(?:(?:tele|cell_|mobile_)?phone|mobile|tel|cell|fax|msisdn|whatsapp)(?:_(?:number|num|no))?|"
    "contact_number|(?:手机|电话|座机|联系方式)(?:号码?)?",
    ID_NUMBER: "(?:id_card|identity|national_id|passport|ssn)(?:_(?:number|num|no))?|id_(?:number|no)|"
    "(?:身份证件?|证件|护照)(?:号码?)?",
    CARD: "(?:(?:credit_|debit_|bank_)?card|bank_account)(?:_(?:number|num|no))?|iban|"
    "(?:银行|信用|储蓄)卡号?|卡号|银行账[号户]",
    KEY: "pass(?:word|wd|code|phrase)|pwd|(?:api|access|secret|private)_key|(?:access_|auth_|api_)?token|"
    "secret|authorization|cookie|cv[vc]|密码|口令|密钥|令牌|验证码",
    NAME: f"(?:{_PERSON_ROLE_REGEX}|full|real|legal|first|last|middle|given|family|sur|nick|display)_name|"
    "姓名|名字|昵称|户名|客户名称?|(?:收件|收货|寄件|联系|持卡|收款|乘车|乘机|申请|投诉)人",
    ADDRESS: r"(?:address|addr|street)(?:_line)?(?:_\d)?|ship_to|地址|住址",
}
_NON_POSTAL_ADDRESS_PATTERN = re.compile(
    r"(?:^|_)(?:e?_?mail|ip|ipv\d|mac|web|url|wallet|server|host|remote)_?addr|邮[箱件]|ip地"
)
_NON_PERSONAL_FIELD_PATTERN = re.compile(
    r"(?:^|_)(?:order|tracking|waybill|transaction|trade|invoice|serial|sku|amount|price|total|balance|minor|"
    r"timestamp)s?(?:_(?:ids?|no|num|numbers?|sn|code))?$|订单$|单号|流水|金额|价格"
)
_REFERENCE_NUMBER_PREFIX_PATTERN = re.compile(
    r"(?:单号|单编号|流水号|交易号|发票号|(?:order|tracking|invoice|transaction)[ _-]?(?:number|no\.?|id|#))"
    r"(?:[\s\"':=#是为]|is)*$|(?-i:\b(?!TEL|MOB|PH|WX|VX|QQ|ID)[A-Z]{1,4}-?|[¥$€£] ?)$",
    re.IGNORECASE | re.ASCII,
)
_ORDER_PREFIX_PATTERN = re.compile(r"(?:订单|order)[\s:]*$", re.IGNORECASE)

_PERSON_FIELD_PATTERN = re.compile(
    rf"(?:^|_)(?:{_PERSON_ROLE_REGEX}|people|account_holder)s?(?:_info)?$|客户$|用户$|顾客$|乘客$|买家$"
)
_PRODUCT_FIELD_PATTERN = re.compile(
    r"item|product|goods|sku|price|tool|function|^type$|hotel|shop$|store$|商品|价格"
)
_PERSON_ATTRIBUTE_PATTERN = re.compile(
    r"phone|mobile|mail|birth|^dob$|^age$|gender|id_card|手机|电话|邮箱|身份证"
)
_COARSE_ADDRESS_PATTERN = re.compile(
    r"city|state|province|region|district|country|zip|post|type|id$|label|[省市区]$|邮编|国家"
)

_HAN_SURNAMES = (
    "王李张刘陈杨黄赵吴周徐孙马朱胡郭何林高罗郑梁谢宋唐许邓韩冯曹彭曾肖田董潘袁蔡蒋余于杜叶程魏苏吕丁任卢姚沈钟姜崔谭陆"
    "范汪廖石金韦贾夏付方邹熊白孟秦邱侯江尹薛闫段雷龙黎史陶贺毛郝顾龚邵万覃武钱戴严欧莫孔向常汤康易乔赖文施洪辛柯庄温"
    "傅萧司诸上樊葛齐伍颜倪聂章鲁岳翟殷詹申耿关兰焦俞左柳甘祝包宁尚符舒阮纪梅童凌毕单季裴霍涂成苗谷盛曲翁冉骆蓝路游"
)
_HAN_RANGE = "\u4e00-\u9fff"
# Chinese has no space after a name, so a third character that usually starts a clause is left out.
_HAN_NAME_REGEX = (
    rf"[{_HAN_RANGE}]{{1,6}}(?:·[{_HAN_RANGE}]{{1,8}})+|(?:欧阳|司马|上官|诸葛|[{_HAN_RANGE}])[{_HAN_RANGE}]"
    rf"(?:(?![想要的请电手订我在是来找说刚昨今有和地身邮退吗呢啊了先女])[{_HAN_RANGE}])?"
)
_NAME_WORD_REGEX = r"[A-ZÀ-Þ][A-Za-zÀ-ɏ'’-]*+(?! ?:)"
_LATIN_NAME_REGEX = (
    rf"{_NAME_WORD_REGEX}(?: (?:(?:de|van|von|der|la|bin) )*(?!I\b)(?:[A-Z]\. )?{_NAME_WORD_REGEX}){{0,3}}"
)
_PERSON_NAME_PATTERN = re.compile(
    rf"(?=[{_HAN_SURNAMES}]|.*·)(?:{_HAN_NAME_REGEX})|(?=\S+ )(?:{_LATIN_NAME_REGEX})"
)
_STREET_WORD_REGEX = r"(?:[#\d]|[A-ZÀ-Þ])[A-Za-zÀ-ɏ\d'/-]*+(?! ?:)(?:\.(?=,| [\d#]))?"
_NOT_LONG_NUMBER_REGEX = r"(?!\d{7}|1[3-9]\d[ -]\d{4})"
_VALUE_REGEXES = {
    PHONE: r"\(?\+?\d(?:[ ().-]{0,2}\d){6,14}(?!\d)",
    ID_NUMBER: r"[A-Za-z]{0,2}\d(?:[ -]?\d){6,17}[Xx]?(?!\d)",
    CARD: r"(?:[A-Z]{2})?\d(?:[ -]?\d){11,25}(?!\d)",
    KEY: r"(?!Bearer |Basic )(?=[A-Za-z]*[\d_@#$%*+=/-]|[A-Za-z]{12})[\w@#$%^*+=/.!~-]{3,}(?<!\.)",
    NAME: rf"(?:(?<=[:=\"'])|(?<=: )|(?=[{_HAN_SURNAMES}]))(?:{_HAN_NAME_REGEX})|{_LATIN_NAME_REGEX}",
    ADDRESS: rf"(?=[{_HAN_RANGE}][^,;。\n]{{0,30}}[省市区县镇路街村巷号])"
    rf"(?:{_NOT_LONG_NUMBER_REGEX}(?!订单|电话|手机|单号)"
    rf"[{_HAN_RANGE}A-Za-z0-9 #()-]){{3,80}}(?<=[号室楼栋幢元层座区路街道村巷弄园厦苑场\dA-Z])(?!\d|[A-Z]\d)"
    r"|\d+[a-z]? (?:[a-z]+ ){1,3}(?:street|st|road|rd|avenue|ave|lane|drive|way|blvd)\b"
    rf"|(?=[^\n]{{0,30}}\d){_STREET_WORD_REGEX}(?:,? {_NOT_LONG_NUMBER_REGEX}{_STREET_WORD_REGEX}){{1,14}}",
}
_INTRODUCTION_REGEX = r"|我叫|my name(?= is)|(?:^|(?<=[,;.|(-] )|(?<=[,;\n]))name(?= ?[:=])"
_INTRODUCTION_PREFILTER_REGEX = "|我叫|my name|name ?[:=]"
_LABEL_SEPARATOR_REGEX = (
    r"(?:[\"']?[ \t]*(?:[:=]|是|为|改[成为到]|\bis\b:?|\bto\b)[ \t]*[\"']?|(?<=[^ -~]) ?| (?=[\d(+]))"
)
_NULL_VALUE_PATTERN = re.compile(
    r"\W*|n/?a|none|null|unknown|anonymous|guest|customer|user|无|未知|匿名", re.IGNORECASE
)


class PiiSpan(NamedTuple):
    start: int
    end: int
    kind: str


def normalize_width(text: str) -> str:
    """Text with full-width letters, digits and signs as their ASCII forms, and of the same length."""
    # `str.translate` makes a dictionary lookup for each character, and few of them are full-width.
    for char in () if text.isascii() else set(_FULL_WIDTH_PATTERN.findall(text)):
        text = text.replace(char, _HALF_WIDTH_CHARS[char])
    return text


def extract_digits(text: str) -> str:
    return re.sub(r"[^0-9]", "", text)


def compute_luhn_checksum(digits: str) -> int:
    """0 for a valid card number."""
    doubled = (sum(divmod(int(digit) * (1 + index % 2), 10)) for index, digit in enumerate(reversed(digits)))
    return sum(doubled) % 10


def find_pattern_spans(text: str) -> list[PiiSpan]:
    """Keys, then e-mail addresses, then numbers, in width-normalized `text`. Spans may overlap."""
    spans: list[PiiSpan] = []
    if compile_prefilter(_KEY_PREFILTER_REGEX)(text):
        spans += (PiiSpan(*match.span(), KEY) for match in _KEY_PATTERN.finditer(text))
    if "@" in text or "%40" in text:
        spans += (PiiSpan(*match.span(), EMAIL) for match in _EMAIL_PATTERN.finditer(text))
    if compile_prefilter(_NUMBER_PREFILTER_REGEX)(text):
        position = 0
        while match := _PERSONAL_NUMBER_PATTERN.search(text, position):
            kind, length = _classify_number(match[0], match.lastgroup)
            if length:
                spans.append(PiiSpan(match.start(), match.start() + length, kind))
            position = match.start() + (length or 1)
    return spans


def _classify_number(text: str, group: str | None) -> tuple[str, int]:
    """The kind of number, and its length within `text`: an amount may follow after a space."""
    if group == "card":
        return CARD, _measure_card_number(text)
    if group == "international":
        return PHONE, _measure_international_number(text)
    return ID_NUMBER if group == "id" else PHONE, len(text)


def _measure_card_number(text: str) -> int:
    digits = extract_digits(text)
    has_trailing_group = len(digits) == 19 and not text[-4].isdigit()
    if has_trailing_group and compute_luhn_checksum(digits) and not compute_luhn_checksum(digits[:16]):
        return len(text) - 4
    # A mistyped card number is still personal, and not every UnionPay card has a check digit.
    is_card_shaped = not text.isdigit() or (digits.startswith("62") and len(digits) in (16, 19))
    return len(text) if is_card_shaped or not compute_luhn_checksum(digits) else 0


def _measure_international_number(text: str) -> int:
    valid, possible = [0], [0]
    for group in re.finditer(r"\d+", text):
        try:
            number = phonenumbers.parse("+" + text[: group.end()].lstrip("+0"))
        except phonenumbers.NumberParseException:
            continue
        if phonenumbers.is_valid_number(number):
            valid.append(group.end())
        if phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE:
            possible.append(group.end())
    return max(valid) or max(possible)


@lru_cache(_MAX_CACHED_KEYS)
def _convert_to_snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", key.strip()).lower()


def _build_label_regex(labels: str) -> str:
    return rf"(?<![A-Za-z])(?i:{labels.replace('_', '[ _-]?')})"


@cache
def _compile_ascii_pattern(regex: str) -> re.Pattern[str]:
    """`re` would evict it from its own cache, which the patterns of each case's values fill."""
    return re.compile(regex, re.ASCII)


class LabelMatcher:
    """The built-in labels, and those that the configuration adds."""

    def __init__(self, configured: Mapping[str, str]) -> None:
        self._configured_kinds = {_convert_to_snake_case(label): kind for label, kind in configured.items()}
        label_regexes = dict(_LABEL_REGEXES)
        for label, kind in self._configured_kinds.items():
            label_regexes[kind] += "|" + re.escape(label)
        self._field_patterns = {
            # The plural `tokens` is a usage count, not a credential.
            kind: re.compile(_build_label_regex(labels) + "(?:(?<!token)e?s)?$")
            for kind, labels in label_regexes.items()
        }
        prefilter_labels = label_regexes | {NAME: label_regexes[NAME] + _INTRODUCTION_PREFILTER_REGEX}
        self._prefilter_regexes = {
            kind: "(?:^|[^A-Za-z])" + relax_regex(_build_label_regex(labels))
            for kind, labels in prefilter_labels.items()
        }
        #: True for every text in which `find_pattern_spans` or `find_labeled_spans` finds something.
        self.may_contain_span = compile_prefilter(
            "@|%40", _KEY_PREFILTER_REGEX, _NUMBER_PREFILTER_REGEX, *self._prefilter_regexes.values()
        )
        label_regexes[NAME] += _INTRODUCTION_REGEX
        self._text_regexes = {
            kind: rf"{_build_label_regex(labels)}{_LABEL_SEPARATOR_REGEX}({_VALUE_REGEXES[kind]})"
            for kind, labels in label_regexes.items()
        }
        self._classify_key_cached = lru_cache(_MAX_CACHED_KEYS)(self._classify_key)
        #: Keys whose field has no kind unless its parent has one. They recur in every case.
        self.neutral_keys: set[str] = set()

    def find_labeled_spans(self, text: str) -> list[PiiSpan]:
        """The values that follow a label in width-normalized `text`."""
        return [
            PiiSpan(*match.span(1), kind)
            for kind, regex in self._prefilter_regexes.items()
            if compile_prefilter(regex)(text)
            for match in _compile_ascii_pattern(self._text_regexes[kind]).finditer(text)
        ]

    def classify_field(
        self, key: str, record: Mapping[str, Any], parent_key: str, parent_kind: str | None
    ) -> str | None:
        """The kind of value in `record[key]`. `parent_key` is the key under which `record` is stored."""
        name, kind, is_person_field = self._classify_key_cached(key)
        if kind:
            return kind
        if name == "name":
            return NAME if _is_person_name_field(record[key], record, parent_key, parent_kind) else None
        if is_person_field and _is_person_name(record[key]):
            return NAME
        if parent_kind == NAME:
            return NAME if name in ("first", "middle", "last", "given", "family", "full") else None
        if parent_kind == ADDRESS:
            return None if _COARSE_ADDRESS_PATTERN.search(name) else ADDRESS
        return parent_kind if name in ("number", "no", "id", "value", "home", "work") else None

    def _classify_key(self, key: str) -> tuple[str, str | None, bool]:
        """The key in snake case, the kind that it labels, and whether it names a person's role."""
        name = _convert_to_snake_case(key)
        kind, is_person_field = self._classify_name(name), bool(_PERSON_FIELD_PATTERN.search(name))
        if not (kind or is_person_field or name == "name") and len(self.neutral_keys) < _MAX_CACHED_KEYS:
            self.neutral_keys.add(key)
        return name, kind, is_person_field

    def _classify_name(self, name: str) -> str | None:
        if name in self._configured_kinds:
            return self._configured_kinds[name]
        if _NON_POSTAL_ADDRESS_PATTERN.search(name):
            return None
        kinds = (kind for kind, pattern in self._field_patterns.items() if pattern.search(name))
        return next(kinds, NON_PERSONAL if _NON_PERSONAL_FIELD_PATTERN.search(name) else None)


def _is_person_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_PERSON_NAME_PATTERN.fullmatch(value.strip()))


def _is_person_name_field(
    value: Any, record: Mapping[str, Any], parent_key: str, parent_kind: str | None
) -> bool:
    """Products, tools and checks have a `name` too."""
    is_person, is_product = _classify_record(parent_key, *record)
    if is_person or parent_kind in (NAME, ADDRESS) or record.get("role") == "user" or isinstance(value, dict):
        return True
    return not is_product and _is_person_name(value)


@lru_cache(maxsize=1024)
def _classify_record(parent_key: str, *keys: str) -> tuple[bool, bool]:
    """Whether a record's keys indicate a person, and whether they indicate a product."""
    parent_name, *names = map(_convert_to_snake_case, (parent_key, *keys))
    is_person = _PERSON_FIELD_PATTERN.search(parent_name) or any(map(_PERSON_ATTRIBUTE_PATTERN.search, names))
    return bool(is_person), any(map(_PRODUCT_FIELD_PATTERN.search, [parent_name, *names]))


def is_plausible_value(text: str, kind: str) -> bool:
    """Whether `text` could be a value of `kind`, rather than a null marker or a reference."""
    if _NULL_VALUE_PATTERN.fullmatch(text) or len(text) > 2000:
        return False
    if kind in NUMERIC_KINDS:
        return len(extract_digits(text)) >= (10 if kind == CARD else 7)
    if kind == ADDRESS:
        return not re.fullmatch(r"[\w.:/@+-]+", text, re.ASCII)
    return kind == KEY or (kind == NAME and len(text) <= 80 and "@" not in text)


def is_reference_number(text: str, span: PiiSpan) -> bool:
    """Whether the text before `span` marks it as an order number. "Order" alone may precede a phone."""
    prefix = text[max(0, span.start - 30) : span.start]
    return bool(
        _REFERENCE_NUMBER_PREFIX_PATTERN.search(prefix)
        or (span.kind == CARD and _ORDER_PREFIX_PATTERN.search(prefix))
    )
