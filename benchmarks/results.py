"""Summarises rounds, as data, text and a bar chart."""

import html
import statistics
from collections.abc import Iterator

from benchmarks.cases import Round

Summary = dict[str, dict[str, dict]]
"""By contender, then by figure: the mean, the standard deviation and every run."""

_CHARTED = ("seconds", "started", "heavy_share")


def summarise(rounds: list[Round]) -> Summary:
    summary: Summary = {}
    for contender, figures in rounds[0].items():
        summary[contender] = {}
        for figure in figures:
            runs = [each[contender][figure] for each in rounds if each[contender][figure] is not None]
            if runs:
                deviation = statistics.stdev(runs) if len(runs) > 1 else None
                summary[contender][figure] = {"mean": statistics.fmean(runs), "sd": deviation, "runs": runs}
    return summary


def describe(summary: Summary) -> Iterator[str]:
    for contender, figures in summary.items():
        text = ", ".join(f"{name} {_with_deviation(value)}" for name, value in figures.items())
        if contender != "stock" and "stock" in summary and "seconds" in figures:
            text += f"; {summary['stock']['seconds']['mean'] / figures['seconds']['mean']:.2f}x stock's speed"
        yield f"  {contender}: {text}"


def bar_chart(summaries: dict[str, Summary]) -> str:
    """SVG. Each benchmark has its own scale."""
    shapes, y = [], 10
    for case, summary in summaries.items():
        figure = next(name for name in _CHARTED if name in next(iter(summary.values())))
        values = {contender: figures[figure] for contender, figures in summary.items()}
        scale = 400 / (max(value["mean"] + (value["sd"] or 0) for value in values.values()) or 1)
        shapes.append(f'<text x="10" y="{y + 14}" font-weight="bold">{html.escape(case)} ({figure})</text>')
        for contender, value in values.items():
            y += 20
            end, spread = 140 + value["mean"] * scale, (value["sd"] or 0) * scale
            colour = "#999999" if contender == "stock" else "#0072b2"
            shapes += [
                f'<text x="132" y="{y + 13}" text-anchor="end">{contender}</text>',
                f'<rect x="140" y="{y}" width="{end - 140:.1f}" height="16" fill="{colour}"/>',
                f'<path d="M{end - spread:.1f} {y + 8}h{2 * spread:.1f}" stroke="black"/>',
                f'<text x="{end + spread + 6:.1f}" y="{y + 13}">{_with_deviation(value)}</text>',
            ]
        y += 30
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{y}" font-family="sans-serif" '
        f'font-size="13"><rect width="100%" height="100%" fill="white"/>{"".join(shapes)}</svg>\n'
    )


def _with_deviation(value: dict) -> str:
    return f"{value['mean']:.3g}" + ("" if value["sd"] is None else f" ± {value['sd']:.2g}")
