"""The resident memory of this process while a function runs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

_SAMPLING_SECONDS = 0.005


def sample_resident_bytes[Result](function: Callable[[], Result]) -> tuple[Result, list[int]]:
    """Return the result of `function`, and samples of the memory, of which the first precedes the call."""
    process = psutil.Process()
    samples = [process.memory_info().rss]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        while wait([future], _SAMPLING_SECONDS).not_done:
            samples.append(process.memory_info().rss)
    return future.result(), samples
