"""Adding up an order. `catalogue.prices(items)` maps each item to its price."""


def order_total(lines, catalogue):
    return sum(catalogue.prices([item])[item] * quantity for item, quantity in lines)
