"""The report of 1,000 tests and 90 nights: python -m tests.benchmarks.bench_report FOLDER"""

import random
import sys
import time
from pathlib import Path

from seatrial import Site
from seatrial.engine.morning import write_page
from tests.deployed.test_retry import browser_page
from tests.report.pages import nights

EXCERPT = (
    'Traceback (most recent call last):\n  File "train.py", line 81, in <module>\n    step(state)\n' * 40
)


def main(folder):
    chance, results = random.Random(0), []
    for n in range(1000):
        marks = "".join(chance.choices(".FES", [90, 5, 4, 1], k=90))
        fields = {"team": f"team-{n % 7}", "accelerator": "v5p-8", "excerpt": EXCERPT, "lost_seconds": n % 90}
        fields["metrics"] = ["speed", "mfu", "tokens_per_second"]
        fields["headline"] = "ValueError: the shapes (8, 4096) and (8, 2048) do not match in layer 12"
        results += nights(f"llama-{n}-v5p-8", marks, lambda ago, n=n: 80 if ago < n % 300 else 100, **fields)
    path, start = folder / "report.html", time.perf_counter()
    write_page(Site(name="bench", output=str(folder)), str(path), results)
    print(f"{path.stat().st_size / 1e6:.2f} MB, written in {time.perf_counter() - start:.1f} s")
    with browser_page() as page:
        page.goto(path.as_uri())
        print(f"loaded in {page.evaluate('performance.now()'):.0f} ms")
        redraw = "() => { const t = Date.now(); show(); document.body.offsetHeight; return Date.now() - t }"
        print(f"the widest filter takes {page.evaluate(redraw):.0f} ms")
        page.locator("summary").first.click()
        for name, width in ("desktop", 1280), ("phone", 390):
            page.set_viewport_size({"width": width, "height": 1100})
            page.screenshot(path=folder / f"{name}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
