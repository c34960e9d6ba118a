import unittest

import accounts
import receipts


class Rename(unittest.TestCase):
    def test_only_the_new_name_exists(self):
        self.assertEqual(accounts.find_customer({"user": "u-1"}), {"name": "Customer One"})
        self.assertFalse(hasattr(accounts, "get_user"))

    def test_callers_work(self):
        self.assertEqual(receipts.heading({"user": "u-1"}), "Receipt for Customer One")
