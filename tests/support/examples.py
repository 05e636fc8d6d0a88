"""The Python examples in the README and the manual. A word after `python` says what one needs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(needs=""):
    blocks = (
        (page, match)
        for page in PAGES
        for match in re.finditer(r"^```python ?(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    )
    return [(page.name, match[2]) for page, match in blocks if match[1] == needs]


def run(code):
    exec(code, {"__name__": "__main__"})
