"""The text of a receipt."""

import accounts


def heading(order):
    return f"Receipt for {accounts.get_user(order)['name']}"
