"""What only a real vLLM can show: `make test-vllm`."""

import re
import urllib.request

import pytest

from tests.engines.conftest import VLLM_HOME, real_vllm
from tests.support.pictures import SMOLVLM, asking, drawn
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not VLLM_HOME, reason="make test-vllm runs these")


def test_vllm_aborts_a_prefill_and_takes_pictures():
    def gauge(name):
        with urllib.request.urlopen(f"{served.engine.engine._url}/metrics") as reply:
            return float(re.search(rf"^vllm:{name}{{\S* (\S+)", reply.read().decode(), re.M)[1])

    one_tile = ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}']
    few = ["--limit-mm-per-prompt", '{"image": 1}']
    with real_vllm(SMOLVLM, engine_args=one_tile + few, step_tokens=128) as served:
        request = {"prompt": list(range(100, 2100)), "max_tokens": 1}
        job = served.start(**request)
        until(lambda: gauge("kv_cache_usage_perc"))
        job.end("cancelled")
        until(lambda: not gauge("kv_cache_usage_perc"))
        served.finish(again := served.start(**request))
        assert (job.token_ids, again.cached_tokens < 1500) == ([], True)
        for colour in ("red", "blue"):
            asked = asking(drawn(colour, (256, 256)), "What colour is the shape?")
            answer = served.answer(messages=asked, max_tokens=10, logprobs=2)
            assert colour in answer.text.lower(), answer.cause
            assert [len(each["top_logprobs"]) for each in answer.logprobs][:1] == [2]
