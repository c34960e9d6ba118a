"""Where invoices are kept."""

from pathlib import Path


def invoice_path(folder, name):
    return Path(folder).resolve() / name
