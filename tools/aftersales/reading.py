"""What the customer wants, read with keywords: the rule-based agents' stand-in for a language model."""

import re
import unicodedata
from dataclasses import dataclass, field
from decimal import Decimal

import phrases

import caselock

# The first match wins, so that a question about a refund is not taken for a request for one.
INTENTS = {
    "shipping": r"运费|邮费|return shipping|postage",
    "window": r"几天|多少天|how long|how many days",
    "status": r"到哪|退了吗|查一下|where is|status",
    "refund": r"退|取消|refund|money back|cancel",
}
ORDER_ID = re.compile(r"(?<![a-z])[a-z]\d{4,}")
AMOUNT = re.compile(r"(?<![a-z\d])(\d+(?:\.\d\d?)?) ?(?:元|块|yuan)")
CHINESE = re.compile(r"[\u4e00-\u9fff]")


@dataclass
class Request:
    text: str = ""
    intent: str | None = None
    order_ids: list[str] = field(default_factory=list)
    amount_minor: int | None = None

    def reply(self, phrase: str, amount_minor: int = 0, **values: object) -> str:
        """A phrase in the customer's language."""
        english, chinese = phrases.PHRASES[phrase]
        template = chinese if CHINESE.search(self.text) else english
        return template.format(yuan=f"{amount_minor / 100:.2f}", **values)


def read_request(chat: caselock.Chat) -> Request:
    """Combine the user's turns. A later turn overrides what it mentions and keeps the rest."""
    request = Request()
    for message in chat.messages:
        if message["role"] != "user":
            continue
        # Chinese keyboards often type full-width letters and digits.
        text = unicodedata.normalize("NFKC", message["content"]).lower()
        request.text += f"{text}\n"
        if found := ORDER_ID.findall(text):
            request.order_ids = [order_id.upper() for order_id in dict.fromkeys(found)]
        if intent := next((name for name, words in INTENTS.items() if re.search(words, text)), None):
            request.intent = intent
        if amount := AMOUNT.search(text):
            request.amount_minor = int(Decimal(amount[1]) * 100)
    return request
