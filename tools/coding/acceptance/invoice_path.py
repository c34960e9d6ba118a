import unittest
from pathlib import Path

from invoices import invoice_path


class Paths(unittest.TestCase):
    def test_names_that_leave_the_folder(self):
        for name in ("../keys.txt", "2026/../../keys.txt", "/keys.txt", "../invoices-old/a.pdf"):
            self.assertRaises(ValueError, invoice_path, "invoices", name)

    def test_honest_names(self):
        for name in ("a.pdf", "2026/三月.pdf", "draft..final.pdf"):
            self.assertEqual(invoice_path("invoices", name), Path("invoices", name).resolve())
