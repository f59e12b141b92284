"""Execute the tutorial's pages, whose own code draws their pictures."""

import argparse
import contextlib
import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "tutorial"


def execute(page: Path, out: Path) -> None:
    """Run a page's `python` blocks in order, as one program that works in the folder `out`."""
    text, names = page.read_text(encoding="utf-8"), {}
    with contextlib.chdir(out):
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.S | re.M):
            # The blank lines make a traceback give the line's number in the page.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(source, page, "exec"), names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", help="names such as parking; the default is all")
    parser.add_argument("--out", type=Path, default=Path("results") / "tutorial")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for page in [FOLDER / f"{name}.md" for name in args.pages] or sorted(FOLDER.glob("*.md")):
        print(page.name)
        execute(page, args.out)
