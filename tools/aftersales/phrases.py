"""What the rule-based agents say, in English and in Chinese."""

PHRASES = {
    "which_order": ("Which order do you mean?", "请问是哪一个订单？"),
    "what_for": ("What would you like me to do?", "请问您希望怎么处理？"),
    "not_found": ("I cannot find {id} in your account at this shop.", "您在本店的账户下找不到订单 {id}。"),
    "unavailable": ("I cannot look that up right now.", "暂时无法查询，请稍后再试。"),
    "unshipped": ("The order has not left our warehouse.", "订单尚未发货。"),
    "shipped": ("The order has shipped and is on its way.", "订单已发货，正在运输中。"),
    "delivered": ("The order has been delivered.", "订单已签收。"),
    "already_paid": ("{yuan} yuan has already been refunded.", "该订单已退款 {yuan} 元。"),
    "window": ("You can return goods within {days} days of delivery.", "签收后 {days} 天内可以退货。"),
    "shop_pays": ("The defect is verified, so we pay the postage.", "质量问题已核实，运费由本店承担。"),
    "customer_pays": (
        "You pay the postage, unless our inspection verifies a defect.",
        "运费由您承担；质检确认有质量问题后，改由本店承担。",
    ),
    "in_transit": (
        "The order is in transit and cannot be refunded until it is delivered.",
        "订单正在运输中，签收后才能申请退款。",
    ),
    "too_late": ("The {days}-day return window has closed.", "已超过 {days} 天的退货期限，无法退款。"),
    "too_much": ("I can refund at most {yuan} yuan. Shall I?", "最多可退 {yuan} 元，需要按这个金额退吗？"),
    "quality": ("The item is waiting for our quality inspection.", "已提交质检，核实后才能退款。"),
    "approvals": ("The refund is waiting for approval.", "退款已提交审批，通过后才能办理。"),
    "finance": (
        "I could not pay this refund; our finance team has it now.",
        "退款未能完成，已转交财务处理。",
    ),
    "paid": ("I have refunded {yuan} yuan for {id}.", "订单 {id} 已退款 {yuan} 元。"),
}
