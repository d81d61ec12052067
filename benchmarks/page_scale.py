"""The page on a large run against a small one: first paint, and frame times while panning and zooming.

`first_paint_ms` ends when the timeline's bars are on the canvas, with a server that has just started.
`first_open_ms` is the same for a run that no server has opened before, and whose index must be built.
The page shows progress meanwhile, from `first_open_shell_ms` on.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.browser import launch_chromium, start_ui

_PAINTED = "() => performance.getEntriesByName('timeline-painted')[0]?.startTime"
_SHELL = "() => performance.getEntriesByName('first-contentful-paint')[0]?.startTime"
# One wheel event a frame. Frames come no faster than the display's, so the time that each takes is measured
# too: reading a pixel back makes the canvas finish its drawing.
_GESTURE = """async (steps) => {
  const pane = document.querySelector('.pane');
  const context = pane.querySelector('canvas').getContext('2d');
  const frame = () => new Promise(requestAnimationFrame);
  const intervals = [], work = [];
  for (const step of steps) {
    let began;
    requestAnimationFrame(() => { began = performance.now(); });
    const sent = performance.now();
    const event = { ...step, clientX: 800, clientY: 500, bubbles: true, cancelable: true };
    pane.dispatchEvent(new WheelEvent('wheel', event));
    await frame();
    context.getImageData(0, 0, 1, 1);
    work.push(performance.now() - began);
    intervals.push(performance.now() - sent);
  }
  const ended = performance.now();
  do await frame(); while (pane.ariaBusy === 'true');
  return { intervals, work, settle: performance.now() - ended };
}"""
_GESTURES = {
    "zoom": [{"ctrlKey": True, "deltaY": step} for step in [-10] * 60 + [10] * 46],
    "pan": [{"deltaX": step} for step in [16] * 60 + [-16] * 60],
}


def _measure(browser, run: Path, *, first_open: bool) -> dict[str, float]:
    with start_ui(run) as server, browser.new_context(viewport={"width": 1600, "height": 900}) as context:
        page = context.new_page()
        page.goto(server.link(f"/runs/{server.json('/api/settings')['run']}/timeline"))
        painted_ms = page.wait_for_function(_PAINTED, polling=50, timeout=600_000).json_value()
        if first_open:
            return {"first_open_ms": painted_ms, "first_open_shell_ms": page.evaluate(_SHELL)}
        figures = {"first_paint_ms": painted_ms}
        for name, steps in _GESTURES.items():
            timed = page.evaluate(_GESTURE, steps)
            figures[f"{name}_frame_ms"] = statistics.mean(timed["intervals"])
            figures[f"{name}_frame_p95_ms"] = statistics.quantiles(timed["intervals"], n=20)[-1]
            figures[f"{name}_drawing_ms"] = statistics.mean(timed["work"])
            figures[f"{name}_settle_ms"] = timed["settle"]
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--small", default="10000", help="a number of tasks, or the folder of a run")
    parser.add_argument("--large", default="1000000", help="a number of tasks, or the folder of a run")
    options = parser.parse_args()
    from makespan.trace.store import read_manifest
    from makespan.trace.synthetic import write_synthetic_run

    samples: dict[str, dict[str, list[float]]] = {"small": defaultdict(list), "large": defaultdict(list)}
    with tempfile.TemporaryDirectory() as home:
        os.environ["MAKESPAN_HOME"] = home
        runs = {}
        for size in samples:
            chosen = getattr(options, size)
            print(f"preparing the {size} run: {chosen}", file=sys.stderr)
            runs[size] = write_synthetic_run(None, int(chosen)) if chosen.isdigit() else Path(chosen)
        tasks = {size: read_manifest(run).tasks for size, run in runs.items()}
        with launch_chromium() as browser:
            for round_number in range(options.runs + 1):
                for size, run in runs.items():
                    print(f"round {round_number} of {options.runs}: {size}", file=sys.stderr)
                    for name, value in _measure(browser, run, first_open=round_number == 0).items():
                        samples[size][name].append(value)
    small, large = ({name: statistics.median(each) for name, each in samples[s].items()} for s in samples)
    figures = {
        name: {"small": round(ms, 1), "large": round(large[name], 1), "ratio": round(large[name] / ms, 2)}
        for name, ms in small.items()
    }
    print(json.dumps({"tasks": tasks, "runs": options.runs, **figures}, indent=2))


if __name__ == "__main__":
    main()
