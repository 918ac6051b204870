import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from condor_docker_net.errors import Error
from condor_docker_net.kernel.batches import Batcher


@pytest.mark.parametrize("bad", [None, "7"])
def test_waiting_calls_are_joined_and_a_failure_reaches_only_its_own_caller(bad):
    batches, all_wait = [], threading.Event()

    def action(text):
        all_wait.wait()
        if bad in text.split():
            raise Error(text)
        batches.append(text.split())

    batcher, texts = Batcher(action, most=5), [str(n) for n in range(12)]
    with ThreadPoolExecutor(len(texts)) as threads:
        calls = {"0": threads.submit(batcher.run, "0")}
        while not batcher._turn.locked() or batcher._waiting:
            time.sleep(0.001)
        calls |= {text: threads.submit(batcher.run, text) for text in texts[1:]}
        while len(batcher._waiting) < len(texts) - 1:
            time.sleep(0.001)
        all_wait.set()
    assert [str(call.exception()) for call in calls.values() if call.exception()] == [bad] * bool(bad)
    assert sorted(text for batch in batches for text in batch) == sorted(set(texts) - {bad})
    assert bad or list(map(len, batches)) == [1, 5, 5, 1]
