"""Settings, declared once for the estimators, the command-line flags and the saved model format.

This package imports neither torch nor NumPy, so that `--help` starts quickly.
"""

from pyg_textgnn.settings.base import Settings
from pyg_textgnn.settings.graph import CODE_SETTINGS, GraphSettings
from pyg_textgnn.settings.han import HANSettings
from pyg_textgnn.settings.spec import contains_code, get_setting_specs, to_json_value

__all__ = [
    "CODE_SETTINGS",
    "GraphSettings",
    "HANSettings",
    "Settings",
    "contains_code",
    "get_setting_specs",
    "to_json_value",
]
