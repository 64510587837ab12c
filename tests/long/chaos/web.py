"""Background responses and batches, through whichever gateway answers."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter

import httpx2
import openai

from tests.support.scripted import text_for

PATIENCE = 120
BATCH_TENANT = "batches"
_ROWS = 30
_TOKENS = 8
_LONG = 100
_EARLY_EVENTS = 7
_CHAT = "/v1/chat/completions"
_TROUBLE = (openai.APIConnectionError, openai.InternalServerError, httpx2.TransportError)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Web:
    def __init__(self, deployment, announcements):
        self._deployment, self._announcements = deployment, announcements
        self._rng = random.Random(0)
        self._api = openai.AsyncOpenAI(
            api_key="none", base_url="http://127.0.0.1", max_retries=0, timeout=PATIENCE
        )
        self.counts = Counter(resumed_streams=0, batches=0)
        self.batch_usage = Counter()
        self.faults = []
        self.long_streams = {}
        """The gateway's port for each stream that has just begun, and has far to go."""

    async def close(self):
        await self._api.close()

    async def create_response(self, case):
        """Returns its id."""
        fields = dict(case.request, priority=case.priority)
        asked = {"input": fields.pop("prompt"), "max_output_tokens": fields.pop("max_tokens")}
        asked |= {"extra_body": fields, "extra_headers": {"Idempotency-Key": case.id}}
        create = lambda api: api.responses.create(model="scripted", background=True, **asked)  # noqa: E731
        return (await self._insist(create)).id

    async def read_response(self, case):
        case.streamed = seen = []
        is_long = case.request["prompt"] == "x" and case.request["max_tokens"] >= _LONG

        async def read_on(api):
            self.counts["resumed_streams"] += bool(seen)
            after = seen[-1]["sequence_number"] if seen else openai.omit
            async with await api.responses.retrieve(
                case.id, stream=True, starting_after=after
            ) as stream:
                async for event in stream:
                    seen.append(event.to_dict())
                    if len(seen) < _EARLY_EVENTS and is_long:
                        self.long_streams[case.id] = api.base_url.port
                    else:
                        self.long_streams.pop(case.id, None)

        await self._insist(read_on)
        self.long_streams.pop(case.id, None)
        assert seen[-1]["type"] in _LAST_EVENTS, "the stream ended early, with no error"

    async def run_batches(self, is_enough):
        """One after another."""
        for number in itertools.count():
            try:
                await self._run_batch(number)
            except Exception as error:
                self.faults.append(f"batch {number}: {error!r}")
            if is_enough.is_set():
                return

    async def _run_batch(self, number):
        body = {"model": "scripted", "messages": [{"role": "user", "content": "x"}]}
        body |= {"max_tokens": _TOKENS, "tenant": BATCH_TENANT}
        seeds = range(number * _ROWS, (number + 1) * _ROWS)
        rows = [
            {"custom_id": str(seed), "url": _CHAT, "body": {**body, "seed": seed}} for seed in seeds
        ]
        data = "\n".join(map(json.dumps, rows)).encode()
        file = await self._insist(
            lambda api: api.files.create(file=("rows", data), purpose="batch")
        )
        asked = {"input_file_id": file.id, "endpoint": _CHAT, "completion_window": "24h"}
        asked["extra_body"] = {"webhook_url": self._announcements.url}
        asked["extra_headers"] = {"Idempotency-Key": f"batch {number}"}
        batch = await self._insist(lambda api: api.batches.create(**asked))
        self._announcements.expected[batch.id] = "batch.completed"
        deadline = time.monotonic() + 2 * PATIENCE
        while batch.status == "in_progress" and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
            batch = await self._insist(lambda api, its_id=batch.id: api.batches.retrieve(its_id))

        assert (batch.status, batch.request_counts.completed) == ("completed", _ROWS), batch
        output = await self._insist(lambda api: api.files.content(batch.output_file_id))
        lines = map(json.loads, output.text.splitlines())
        answers = [
            (int(each["custom_id"]), each["response"]["body"]["choices"][0]["message"])
            for each in lines
        ]
        texts = sorted((seed, message["content"]) for seed, message in answers)
        assert texts == [(seed, text_for(seed, _TOKENS)) for seed in seeds], texts
        used = {"prompt_tokens": batch.usage.input_tokens, "generation_tokens": _ROWS * _TOKENS}
        self.batch_usage.update(jobs=_ROWS, **used)
        self.counts["batches"] += 1

    async def _insist(self, call):
        """A gateway may be dead, and Redis may be full."""
        deadline = time.monotonic() + PATIENCE
        while True:
            gateway = self._rng.choice(self._deployment.gateways)
            try:
                return await call(self._api.with_options(base_url=f"{gateway.url}/v1"))
            except _TROUBLE:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.2)


def stream_faults(streamed, journal):
    """What is wrong with the events of a response, by its job's journal."""
    found = []
    if [event["sequence_number"] for event in streamed] != list(range(len(streamed))):
        found.append("its stream has a gap or a repeat")
    if "".join(event.get("delta", "") for event in streamed) != journal.text:
        found.append("its stream has other text than the journal")
    return found
