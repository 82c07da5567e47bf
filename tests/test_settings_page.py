"""The table in docs/settings.md must match the setting specs. Run this file to regenerate it."""

import json
from pathlib import Path

from pyg_textgnn.settings import GraphSettings, HANSettings, get_setting_specs

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
HEADER = "| setting | meaning | `default` | `passage` | HAN |\n|---|---|---|---|---|\n"
COLUMNS = [GraphSettings("default"), GraphSettings("passage"), HANSettings()]


def format_default(settings, name):
    if name not in get_setting_specs(type(settings)):
        return "n/a"
    preset = settings.get_preset_values()
    value = preset.get(name, getattr(settings, name))
    if value is None:
        return "[automatic](#automatic-values)" if name in preset else ""
    return f"`{json.dumps(value) if isinstance(value, str | tuple | dict) else value}`"


def format_choices(name, metavar):
    if name == "device" or not metavar.islower():  # The help of `device` lists its values.
        return ""
    return f" One of `{'`, `'.join(metavar.split('|'))}`."


def format_table():
    rows = []
    for name, spec in (get_setting_specs(GraphSettings) | get_setting_specs(HANSettings)).items():
        description = spec.help + format_choices(name, spec.constraint.metavar)
        rows.append([f"`{name}`", description, *(format_default(settings, name) for settings in COLUMNS)])
    return HEADER + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_settings_table_is_up_to_date():
    assert format_table() + "\n" in PAGE.read_text("utf-8"), "run: python tests/test_settings_page.py"


if __name__ == "__main__":
    prefix, _, remainder = PAGE.read_text("utf-8").partition(HEADER[:-1])
    PAGE.write_text(prefix + format_table() + "\n" + remainder.partition("\n\n")[2], "utf-8")
