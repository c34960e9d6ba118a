import unittest

import money


class Split(unittest.TestCase):
    def test_the_remainder_goes_first(self):
        self.assertEqual(money.split_evenly(1001, 3), [334, 334, 333])
        self.assertEqual(money.split_evenly(1, 3), [1, 0, 0])

    def test_no_parts(self):
        self.assertRaises(ValueError, money.split_evenly, 100, 0)

    def test_formatting_is_as_before(self):
        self.assertEqual(money.as_yuan(29905), "299.05")
