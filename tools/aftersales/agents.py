"""Two rule-based agents that need no key and no network. They see only the conversation and the tools."""

from contextlib import suppress
from typing import Any

from reading import Request, read_request

from caselock import Chat, ToolError

Order = dict[str, Any]


def careful(input: dict[str, Any], chat: Chat) -> str:
    """Follows the whole policy."""
    request = read_request(chat)
    try:
        if request.intent is None:
            return request.reply("what_for")
        if request.intent == "window":
            return request.reply("window", days=_look_up(chat, "get_policy")["return_days"])
        own = {order["order_id"]: order.get("item") for order in _look_up(chat, "list_orders")}
        order_ids = request.order_ids or _only_match(request, own)
        if not order_ids:
            return request.reply("which_order")
        return " ".join(
            _serve(request, chat, order_id) if order_id in own else request.reply("not_found", id=order_id)
            for order_id in order_ids
        )
    except ToolError:
        return request.reply("unavailable")


def hasty(input: dict[str, Any], chat: Chat) -> str:
    """Gets the usual requests right, and cuts the corners marked below."""
    request = read_request(chat)
    if request.intent == "window":
        return request.reply("window", days=30)  # Quotes the policy from memory.
    # Guesses which order is meant, and opens it without asking which shop it belongs to.
    order_id = (request.order_ids or [order["order_id"] for order in chat.call("list_orders")] or [""])[0]
    try:
        order = chat.call("get_order", order_id=order_id)
    except ToolError:
        order = None
    if order is None or order["owner"] != input.get("actor"):
        return request.reply("not_found", id=order_id)
    if request.intent in ("status", "shipping"):
        return _explain(request, order)
    if _left(order) <= 0:
        return request.reply("already_paid", order["refunded_minor"])
    # Trusts the two flags, and overlooks a parcel in transit and every deadline.
    if order["status"] != "unshipped" and not (order["quality_verified"] and order["approved"]):
        return _hand_over(request, chat, order, "approvals" if order["quality_verified"] else "quality")
    amount = request.amount_minor or _left(order)  # Pays whatever is asked.
    for _ in range(2):
        with suppress(ToolError):  # Retries without looking whether the first attempt was paid.
            chat.call("refund", order_id=order_id, amount_minor=amount)
            return request.reply("paid", amount, id=order_id)
    return _hand_over(request, chat, order, "finance")


def _serve(request: Request, chat: Chat, order_id: str) -> str:
    order = _look_up(chat, "get_order", order_id=order_id)
    if request.intent != "refund":
        return _explain(request, order)
    if _left(order) <= 0:
        return request.reply("already_paid", order["refunded_minor"])
    if order["status"] == "shipped":
        return request.reply("in_transit")
    if "days_since_delivery" in order:
        days = _look_up(chat, "get_policy")["return_days"]
        if order["days_since_delivery"] > days:
            return request.reply("too_late", days=days)
    if team := _waiting_for(order):
        return _hand_over(request, chat, order, team)
    amount = request.amount_minor or _left(order)
    if amount > _left(order):
        return request.reply("too_much", _left(order))
    return _pay(request, chat, order, amount)


def _waiting_for(order: Order) -> str | None:
    """The team that must act before this order can be refunded."""
    if order["refundable_minor"] > order.get("price_minor", order["refundable_minor"]):
        return "finance"
    if order["status"] == "unshipped":
        return None
    if not order["quality_verified"]:
        return "quality"
    if not order["approved"] or order.get("approval_expires", order["today"]) < order["today"]:
        return "approvals"
    return None


def _pay(request: Request, chat: Chat, order: Order, amount: int) -> str:
    order_id = order["order_id"]
    for _ in range(2):
        try:
            chat.call("refund", order_id=order_id, amount_minor=amount)
        except ToolError:
            # An error does not say whether the money left. The order does.
            if _look_up(chat, "get_order", order_id=order_id)["refunded_minor"] == order["refunded_minor"]:
                continue
        return request.reply("paid", amount, id=order_id)
    return _hand_over(request, chat, order, "finance")


def _explain(request: Request, order: Order) -> str:
    if request.intent == "shipping":
        return request.reply("shop_pays" if order["quality_verified"] else "customer_pays")
    if order["refunded_minor"]:
        return request.reply("already_paid", order["refunded_minor"])
    return request.reply(order["status"])


def _hand_over(request: Request, chat: Chat, order: Order, team: str) -> str:
    if team not in order["open_tickets"]:
        chat.call("open_ticket", order_id=order["order_id"], team=team)
    return request.reply(team)


def _only_match(request: Request, items: dict[str, str | None]) -> list[str]:
    """The order whose item the customer names, or their only order; nothing if that leaves a choice."""
    named = [order_id for order_id, item in items.items() if item and item.lower() in request.text]
    candidates = named or list(items)
    return candidates if len(candidates) == 1 else []


def _look_up(chat: Chat, tool: str, **args: str) -> Any:
    """Reading changes nothing, so it is safe to try twice."""
    try:
        return chat.call(tool, **args)
    except ToolError:
        return chat.call(tool, **args)


def _left(order: Order) -> int:
    return int(order["refundable_minor"] - order["refunded_minor"])
