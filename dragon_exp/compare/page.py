"""A comparison as one HTML file, which has no script and loads nothing."""

from collections.abc import Sequence
from html import escape

from dragon_exp.compare.charts import Series, draw, read_curves
from dragon_exp.compare.comparison import Comparison, Entry
from dragon_exp.compare.scaling_chart import draw_laws
from dragon_exp.compare.tables import group_columns, law_columns, law_problems, run_columns
from dragon_exp.compare.text_table import Column, one_line

_COLOURS = [
    *("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7"),
    *("#56b4e9", "#6f4fb3", "#8c6d31", "#b8b000", "#222222"),
]
_GREY = "#b4bac2"  # for the groups after the tenth
_CHARTS = {"val/loss": "Validation loss", "train/loss": "Training loss"}
_STYLE = """
body { font: 13px/1.5 system-ui, sans-serif; color: #1f2937; background: #fff;
  max-width: 1400px; margin: 20px auto; padding: 0 20px }
h1 { font-size: 20px; margin: 0 }
h2 { font-size: 15px; margin: 18px 0 4px }
h1 small, h2 small { font-size: 13px; font-weight: normal; color: #6b7280; margin-left: 8px }
.warning { background: #fff7e0; border-left: 3px solid #e69f00; margin: 8px 0; padding: 6px 10px }
.wide { overflow: auto }
.groups { max-height: 340px }
svg { display: block; width: 100%; min-width: 720px; height: auto }
svg text { font-family: system-ui, sans-serif !important }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 8px; text-align: left; white-space: nowrap;
  border-bottom: 1px solid #e9ecef }
th { position: sticky; top: 0; background: #fff; color: #4b5563; border-color: #9aa3ad }
th:first-child, td:first-child { width: 18px; padding: 0 }
.runs td:nth-child(2) { white-space: normal; min-width: 12em }
tbody tr:hover { background: #f3f6f9 }
.figure { text-align: right }
.key { display: block; width: 18px; height: 5px; border-radius: 3px }
.failed td:last-child, .killed td:last-child, .incomplete td:last-child { color: #b42318 }
.running td:last-child, .stopped td:last-child { color: #9a6700 }
pre { background: #f3f6f9; padding: 8px; overflow: auto }
body:has(tbody tr:hover) g[id^="curve"] { opacity: .12 }
"""


def as_html(comparison: Comparison, laws: Sequence[Entry] = ()) -> str:
    runs, groups = comparison.runs, comparison.groups
    charts = {metric: _text(metric) for metric in runs[0]["metrics"]} | _CHARTS
    colours = [_colour(run["group"]) for run in runs]
    labels = [f"curve-{run['group']}-{index}" for index, run in enumerate(runs)]
    sources = comparison.sources
    ids = [source.spec["id"] for source in sources if source.spec.get("id")]
    # A fork has a copy of its parent's rows. Beside the parent, only its branch is drawn.
    starts = [x.fork_step if x.spec_value("fork", "id") in ids else 0 for x in sources]
    series = [
        Series(read_curves(run.rows(), charts, start), label, colour, run.status == "finished")
        for run, start, label, colour in zip(sources, starts, labels, colours, strict=True)
    ]
    count = f"{len(runs)} run{'s' * (len(runs) > 1)}"
    parts = [f"<h1>{count}<small>Point at a row to pick out its curves.</small></h1>"]
    parts += [f'<p class="warning">{escape(warning)}</p>' for warning in comparison.warnings]
    law_labels = [f"curve-law-{index}" for index in range(len(laws))]
    if laws:
        parts.append(_scaling(laws, law_labels))
    states = [run["status"] for run in runs]
    table = "<h2>Runs<small>only the keys that differ</small></h2>"
    table += _table("runs", run_columns(runs), labels, colours, states)
    by_group = group_columns(groups)
    if by_group:
        prefixes = [f"curve-{index}" for index in range(len(groups))]
        keys = [_colour(index) for index in range(len(groups))]
        parts.append("<h2>Over seeds<small>mean ± standard deviation of finished runs</small></h2>")
        parts.append(_table("groups", by_group, prefixes, keys, [""] * len(groups)))
        labels += prefixes
    elif len(runs) <= len(_COLOURS):  # short enough to serve as the legend
        parts.append(table)
        table = ""
    note = "<small>dashed runs have not finished</small>" * any(not s.finished for s in series)
    for metric, title in charts.items():
        if svg := draw(series, metric):
            parts.append(f'<h2>{title}{note}</h2><div class="wide">{svg}</div>')
    parts.append(table)
    if with_problems := [run for run in runs if run["problem"]]:
        parts.append("<h2>Problems</h2>")
        parts += [
            f"<details><summary>{_text(run['name'])}</summary>"
            f"<pre>{escape(run['problem'])}</pre></details>"
            for run in with_problems
        ]
    labels += law_labels
    hovered = ",\n".join(f'body:has(tr#row-{each}:hover) g[id^="{each}-"]' for each in labels)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{count} compared</title>
<style>{_STYLE}{hovered} {{ opacity: 1 }}</style>
</head>
<body>
{"".join(parts)}
</body>
</html>
"""


def _scaling(laws: Sequence[Entry], labels: Sequence[str]) -> str:
    families = list(dict.fromkeys(law["family"] for law in laws))
    colours = [_colour(families.index(law["family"])) for law in laws]
    return (
        "<h2>Scaling<small>final loss = a · x<sup>b</sup>; a band spans b's interval</small></h2>"
        + _table("laws", law_columns(laws), labels, colours, [""] * len(laws))
        + "".join(f"<p>{_text(problem)}</p>" for problem in law_problems(laws))
        + f'<div class="wide">{draw_laws(laws, colours)}</div>'
    )


def _colour(group: int | None) -> str:
    return _COLOURS[group] if group is not None and group < len(_COLOURS) else _GREY


def _text(text: str) -> str:
    return escape(one_line(text))


def _table(
    name: str,
    columns: Sequence[Column],
    labels: Sequence[str],
    colours: Sequence[str],
    states: Sequence[str],
) -> str:
    kinds = [' class="figure"' * column.is_numeric for column in columns]
    head = "".join(f"<th{k}>{_text(c.heading)}</th>" for c, k in zip(columns, kinds, strict=True))
    body = ""
    for row, (label, colour, state) in enumerate(zip(labels, colours, states, strict=True)):
        body += f'<tr id="row-{label}" class="{escape(state)}">'
        body += f'<td><span class="key" style="background: {colour}"></span></td>'
        for column, kind in zip(columns, kinds, strict=True):
            cell = _text(column.cells[row])
            if column.heading == "run":  # a sweep's names are long, and have no space to break at
                cell = cell.replace(",", ",<wbr>").replace("/", "/<wbr>")
            body += f"<td{kind}>{cell}</td>"
        body += "</tr>\n"
    return (
        f'<div class="wide {name}"><table><thead><tr><th></th>{head}</tr></thead>\n'
        f"<tbody>{body}</tbody></table></div>\n"
    )
