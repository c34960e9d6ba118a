"""Looking up who placed an order."""

CUSTOMERS = {"u-1": {"name": "Customer One"}}


def get_user(order):
    return CUSTOMERS[order["user"]]
