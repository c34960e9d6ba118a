import unittest

from client import request_options

URL = "https://shop.example"


class Timeout(unittest.TestCase):
    def test_zero_is_kept(self):
        self.assertEqual(request_options(URL, 0)["timeout"], 0)
        self.assertEqual(request_options(URL, 0.0)["timeout"], 0)

    def test_an_omitted_timeout_is_the_default(self):
        self.assertEqual(request_options(URL)["timeout"], 30)
        self.assertEqual(request_options(URL, None)["timeout"], 30)

    def test_validation_survives(self):
        self.assertRaises(ValueError, request_options, URL, -1)
        self.assertRaises(ValueError, request_options, "ftp://shop.example", 0)
