"""A toy coding agent with one trick: `value or DEFAULT` loses a zero, so it tests for None instead."""

import re
import sys
from pathlib import Path

request = sys.stdin.read()
changed = []
for file in sorted(Path().glob("*.py")) if "default" in request else []:
    source, count = re.subn(r"(\w+) or ([A-Z_]+)\b", r"\2 if \1 is None else \1", file.read_text("utf-8"))
    if count:
        file.write_text(source, "utf-8", newline="")
        changed.append(file.name)
print(f"Changed {', '.join(changed)}." if changed else "I do not know how to do that.")
