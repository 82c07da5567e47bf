from unittest.mock import patch

import pytest

from pyg_textgnn.graph.edge_type import EDGE_TYPES


@pytest.fixture(autouse=True)
def restore_registry():
    with patch.dict(EDGE_TYPES):
        yield
