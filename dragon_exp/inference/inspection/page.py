"""An inspection as one HTML file, which has no script and loads nothing."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2

from dragon_exp.inference.inspection.charts import chart, graphs, sparsity

_TEMPLATE = """\
{% macro passages(unit) %}
<td class="text">
{% set top = unit.passages[0]["values"] | max if unit.passages else 1 %}
{% for passage in unit.passages %}
<div>
{%- for token in passage.tokens %}{% set value = passage["values"][loop.index0] %}
{%- if value > 0 %}<mark title="{{ value }}" style="--a: {{ (value / top) | round(2) }}">
{{- token | visible }}</mark>{% else %}{{ token | visible }}{% endif %}
{%- endfor %}</div>
{% else %}It never fires on this text.
{% endfor %}
</td>
{% endmacro %}
{% macro neuron_table(neurons) %}
<div class="units">
{% for neuron in neurons %}
<table><tr><td><b>neuron {{ neuron.layer }}:{{ neuron["index"] }}</b><br>
head {{ neuron.head }}, fires on {{ "{:.1%}".format(neuron.fires) }}<br>
{% if "correlation" in neuron %}correlation {{ "%.2f" % neuron.correlation }}
{% else %}peak {{ "%.3g" % neuron.peak }}{% endif %}
</td>{{ passages(neuron) }}</tr></table>
{% endfor %}
</div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Inside a Dragon</title>
<style>
body { margin: 20px auto; padding: 0 20px; max-width: 1400px; background: #fff; color: #1f2937;
  font: 13px/1.5 system-ui, sans-serif }
h1 { margin: 0; font-size: 20px }
h2 { margin: 18px 0 4px; font-size: 15px }
small { margin-left: 8px; font-size: 13px; font-weight: normal; color: #6b7280 }
.chart { overflow: auto }
svg { display: block; width: 100%; min-width: 720px; height: auto }
svg text { font-family: system-ui, sans-serif !important }
.units { display: grid; gap: 0 24px;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 580px), 1fr)) }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 8px; border-bottom: 1px solid #e9ecef; text-align: right }
.units td { text-align: left; vertical-align: top }
.units td:first-child { width: 13em; padding-left: 0; color: #4b5563 }
.text { font: 12px/1.6 ui-monospace, monospace; overflow-wrap: anywhere }
.text div { white-space: pre-wrap; unicode-bidi: isolate }
mark { background: rgb(230 159 0 / var(--a)); color: inherit }
.note { padding: 6px 10px; border-left: 3px solid #e69f00; background: #fff7e0 }
</style>
</head>
<body>
<h1>Inside a Dragon<small>{{ path }}, step {{ step }}, on {{ "{:,}".format(tokens) }} tokens</small>
</h1>
{% for note in notes %}<p class="note">{{ note }}</p>{% endfor %}
<h2>Sparsity<small>x is which neurons fire, and g what they pass on</small></h2>
<div class="chart">{{ sparsity_chart | safe }}</div>
<h2>The neuron graph<small>the {{ "{:,}".format(graph.trained.edges) }} strongest entries of
decoder · encoder</small></h2>
<div class="chart">{{ graph_chart | safe }}</div>
{% for word in words %}
<h2>“{{ word.word | visible }}”<small>{{ word["count"] }} times; the neurons and synapses that
respond most at its last token</small></h2>
{{ neuron_table(word.neurons) }}
<div class="units">
{% for synapse in word.synapses %}
<table><tr><td><b>synapse {{ synapse.layer - 1 }}:{{ synapse["from"] }} →
{{ synapse.layer }}:{{ synapse.to }}</b><br>
strength {{ "%.3g" % synapse.before }} → {{ "%.3g" % synapse.after }}<br>
correlation {{ "%.2f" % synapse.correlation }}</td>{{ passages(synapse) }}</tr></table>
{% endfor %}
</div>
{% endfor %}
{% if neurons %}
<h2>Neurons<small>as layer:index, with the passages that excite them most</small></h2>
{{ neuron_table(neurons) }}
{% endif %}
<h2>Figures</h2>
<table><tr><th>layer<th>active in x<th>active in g<th>never fire</tr>
{% for layer in layers %}
<tr><td>{{ layer.layer }}
{% for key in ("x", "g", "silent") %}<td>{{ "{:.1%}".format(layer[key]) }}{% endfor %}</tr>
{% endfor %}
</table><br>
<table><tr><th>graph<th>threshold<th>largest degree<th>communities<th>modularity</tr>
{% for name, each in graph.items() %}
<tr><td>{{ name }}<td>{{ "%.3g" % each.threshold }}<td>{{ each.largest_degree }}
<td>{{ each.communities | length }}<td>{{ "%.3f" % each.modularity }}</tr>
{% endfor %}
</table>
</body>
</html>
"""


def as_html(report: Mapping[str, Any]) -> str:
    """The template escapes every value but the charts."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["visible"] = _visible
    charts = {"sparsity_chart": chart(sparsity, report), "graph_chart": chart(graphs, report)}
    return environment.from_string(_TEMPLATE).render(**report, **charts)


def _visible(text: str) -> str:
    """Show line ends as ↵, and other control characters as Unicode's pictures of them."""
    return re.sub("[\0-\x1f]", lambda found: chr(0x2400 + ord(found[0])), text.replace("\n", "↵"))
