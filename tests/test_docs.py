"""The manual against the product. `python -m tests.test_docs` rewrites its tables of keys."""

import dataclasses
import json
import re

import pytest
from lightning.pytorch import Trainer

import dragon_exp
from dragon_exp.config.choices import choice_classes
from dragon_exp.config.compose import group_choices
from dragon_exp.config.fields import keys_of
from dragon_exp.config.parse import hints, known_keys, to_dict
from dragon_exp.config.schema import Config, GroupConfig
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
KEYS = ROOT / "docs" / "keys.md"
HEADER = """# Keys

Written from the schema in `dragon_exp/config/`. A preset may set other values; `--cfg job` prints
those of a command. [Config](config.md#overrides) explains the tags. GDPO and distillation list
their keys, and those of their data, models and callbacks, at the end of their own pages.
"""
OWN_HEADER = """## Keys

Written from the schema. [Config](config.md#overrides) explains the tags.
"""


def leaves(node, prefix=""):
    for key, about in keys_of(node).items():
        value = getattr(node, key)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value, about


def table(prefix, classes):
    owners = {}
    for name, cls in classes.items():
        for key, value, about in leaves(cls()):
            default = json.dumps(to_dict(value))
            owners.setdefault((key, default, about.tag, about.doc), []).append(name)
    lines = ["| Key | Default | Tag | Only for | Meaning |", "|---|---|---|---|---|"]
    for (key, default, tag, doc), names in owners.items():
        only = "" if len(names) == len(classes) else ", ".join(names)
        lines.append(f"| `{prefix}{key}` | `{default}` | {tag} | {only} | {doc} |")
    return "\n".join(lines) if owners else "No keys."


def page_of(cls):
    """The keys of tasks/NAME/ go in docs/NAME.md, if it exists. All others go in docs/keys.md."""
    page = ROOT / "docs" / f"{cls.__module__.split('.')[-2]}.md"
    return page if cls.__module__.startswith("dragon_exp.tasks.") and page.exists() else KEYS


def pages_with_keys():
    """The text that each page with tables of keys should have."""
    parts = {KEYS: [HEADER, table("", {"": Config}) + "\n"]}
    for name, hint in hints(Config).items():
        classes = {"": GroupConfig} if name == "groups" else choice_classes().get(name, {"": hint})
        if not all(map(dataclasses.is_dataclass, classes.values())):
            continue
        prefix = f"{name}.NAME." if name in ("groups", "callbacks") else f"{name}."
        for page in set(map(page_of, classes.values())):
            own = {choice: cls for choice, cls in classes.items() if page_of(cls) == page}
            heading = f"## {name}"
            if page != KEYS:
                prose = page.read_text(encoding="utf-8").partition("\n## Keys\n")[0]
                parts.setdefault(page, [prose, OWN_HEADER])
                heading = "### " + ", ".join(f"`{name}={choice}`" for choice in own)
            parts[page].append(f"{heading}\n\n{table(prefix, own)}\n")
    return {page: "\n".join(texts) for page, texts in parts.items()}


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_tables_of_keys_are_current():
    for page, text in pages_with_keys().items():
        assert page.read_text(encoding="utf-8") == text, page.name


def test_the_keys_choices_and_names_that_the_manual_quotes_exist():
    keys, groups, wrong = known_keys(), group_choices(), []
    for page in PAGES:
        for quoted in re.findall(r"`([a-z_]+[.=][\w.=]+)`", page.read_text(encoding="utf-8")):
            key, _, value = quoted.partition("=")
            key = re.sub(r"^(groups|callbacks|data\.sources)\.\w+\.", r"\1.*.", key)
            first, _, rest = key.partition(".")
            if key in groups and value.islower():
                exists = value in groups[key] or key == "model"  # the examples add models
            elif first == "trainer" and hasattr(Trainer, rest):
                exists = True
            elif first == "dragon_exp":
                exists = rest in (*dragon_exp.__all__, "json")
            else:
                is_key = first in hints(Config) and rest not in (
                    "",
                    "training",
                    "json",
                    "yaml",
                    "fingerprint",
                )
                is_entry = re.fullmatch(
                    r"(groups|callbacks|data\.sources|model\.options)\.\w+", key
                )
                exists = not is_key or is_entry or key in keys or rest.endswith("_target_")
            wrong += [f"{page.name}: {quoted}"] * (not exists)
    assert wrong == []


def test_the_training_program_example_runs(capsys):
    [example] = blocks("docs/performance.md", "python")
    exec(example, {})
    assert "'replay_count': 10" in capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{target}#{anchor}"


if __name__ == "__main__":
    for page, text in pages_with_keys().items():
        page.write_text(text, encoding="utf-8")
