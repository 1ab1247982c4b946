"""Turns the trials' numbers into a Markdown table."""

from statistics import median

HEADINGS = ("Row", "Figure", "agentflow", "Beside", "Ratio", "Target", "Result")
RULE = ("---",) * len(HEADINGS)


def lines(name, row, samples):
    medians = {key: median(values) for key, values in samples.items()}
    measured = {key.partition(".")[0] for key in medians}
    for figure in row.figures:
        ours = max(samples[figure.ours]) if figure.is_peak else medians[figure.ours]
        beside = ratio = ""
        judged = ours
        if figure.other:
            label, key = figure.other
            if key.partition(".")[0] in measured:
                judged = ours / medians[key]
                beside, ratio = f"{label}: {_amount(medians[key], figure.unit)}", f"{judged:.2f} x"
            else:
                judged, beside = None, f"{label}: skipped"
        yield name, figure.title, _amount(ours, figure.unit), beside, ratio, *_verdict(figure, judged)


def failure(name):
    return name, "", "", "", "", "", "**failed**"


def show(*rows):
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def _verdict(figure, value):
    limit = figure.at_most or figure.at_least
    if limit is None:
        return "", ""
    target = f"{'≤' if figure.at_most else '≥'} {limit:g} {'x' if figure.other else figure.unit}".strip()
    if value is None:
        return target, ""
    return target, "met" if (value <= limit if figure.at_most else value >= limit) else "**missed**"


def _amount(value, unit):
    return f"{value:,.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()
