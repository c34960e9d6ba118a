import unittest

from client import request_options


class Options(unittest.TestCase):
    def test_a_timeout_is_passed_on(self):
        self.assertEqual(request_options("https://shop.example", 5)["timeout"], 5)
