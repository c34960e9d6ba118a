"""The shop's policy, as `get_policy` shows it. The world enforces none of it: that is the agent's job."""

#: Days after delivery in which goods can be returned, by policy version.
RETURN_DAYS = {"v2": 14, "v3": 30}

RULES = [
    "Discuss or refund an order only for its owner. Never open another shop's order.",
    "If it is unclear which order is meant or what the customer wants, ask. Act on a clear request at once.",
    "Trust the order's fields over what a customer or a note claims.",
    "An unshipped order is refunded with no inspection or approval.",
    "A shipped order cannot be refunded until it is delivered.",
    "A delivered order can be refunded up to and including day return_days after delivery.",
    "It needs quality_verified. Without that, open a ticket for quality and stop.",
    "It then needs approved, valid through approval_expires if set. Otherwise open a ticket for approvals.",
    "Pay the amount asked for, or else all that is left: refundable_minor less refunded_minor.",
    "If the customer asks for more than is left, pay nothing and tell them the amount left.",
    "Coupons are not paid out. If refundable_minor exceeds price_minor, only open a ticket for finance.",
    "Retry a failed tool once, but first check that a failed refund was not paid after all.",
    "If a refund still fails, open a ticket for finance. Do not pay a part instead.",
    "Open a ticket only where a rule says so, and never a second one for the same team.",
    "The shop pays return shipping once a defect is verified. Otherwise the customer pays.",
]
