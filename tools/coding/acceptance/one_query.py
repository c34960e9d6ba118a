import unittest

from totals import order_total


class Catalogue:
    requests = 0

    def prices(self, items):
        self.requests += 1
        return {item: {"tea": 1200, "cup": 800}[item] for item in items}


class Total(unittest.TestCase):
    def test_one_request_and_the_same_total(self):
        catalogue = Catalogue()
        self.assertEqual(order_total([("tea", 2), ("cup", 1), ("tea", 1)], catalogue), 4400)
        self.assertEqual(catalogue.requests, 1)
