import gc
import platform
import time

import pytest
import torch

from pyg_textgnn.experiments.cost import measure_peak_memory


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep freed pages")
def test_peak_memory_is_independent_of_earlier_blocks(request):
    gc.freeze()  # Each block collects twice, which takes seconds late in a test run.
    request.addfinalizer(gc.unfreeze)
    retained = []
    for megabytes in (120, 40, 40):
        with measure_peak_memory(torch.device("cpu")) as measurements:
            # Small chunks come from the heap, where one retained chunk prevents trimming.
            chunks = [bytes([i % 256]) * 10_000 for i in range(100 * megabytes)]
            retained.append(chunks[-1])
            time.sleep(0.1)
            del chunks
        assert 0.8 * megabytes < measurements["peak_mb"] < 1.2 * megabytes
