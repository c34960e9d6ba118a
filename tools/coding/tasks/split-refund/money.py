"""Amounts, in fen."""


def as_yuan(minor):
    return f"{minor // 100}.{minor % 100:02d}"
