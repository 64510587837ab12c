"""A runtime with no torch: one token is one byte, and the answer is a function of the seed.

A prompt can hold an order to the engine:

    say:TEXT   answer TEXT, then the end token
    !kill      kill the process, at the third token
    !fatal     fail as a device does when it is past use
    !hang      never finish the step
    !fail      fail this job alone

`python -m tests.support.scripted` runs a worker on it, with the settings of the environment.
"""

import functools
import os
import signal
import sys
import threading
import time

from lmworker.errors import EngineError
from lmworker.renderers import Prompt
from lmworker.runtime.engines.inbox import Inbox
from lmworker.runtime.facts import ModelFacts
from lmworker.runtime.renderers.table import TableRenderer
from lmworker.runtime.runtime import Runtime

END = 256
CONTEXT = 100_000


@functools.cache
def _script():
    return "".join(f"{n}{'é🙂 '[n % 3]}" for n in range(1000, 30_000)).encode()


def tokens_for(seed, count):
    start = _script().index(b" ", seed % 5000)
    return list(_script()[start : start + count])


def text_for(seed, count):
    return bytes(tokens_for(seed, count)).decode(errors="replace")


class ByteRenderer(TableRenderer):
    def __init__(self):
        pieces = [*(bytes([byte]) for byte in range(END)), b"<end>"]
        super().__init__(pieces, {"<end>": END}, {"eos": "<end>"})

    @classmethod
    def load(cls, files, template):
        return cls()

    def render(self, conversation):
        turns = "".join(f"[{m['role']}]{m['content']}" for m in conversation.messages)
        text = turns + "[assistant]" * conversation.add_generation_prompt + conversation.primer
        return Prompt(text, self.encode_plain(text))

    def encode_plain(self, text):
        return list(text.encode())


class ScriptedEngine(Inbox):
    saturated = False

    def __init__(self, capacity, context_length, step_seconds):
        super().__init__()
        self.capacity, self.context_length, self.features = capacity, context_length, {}
        self.step_seconds = step_seconds

    def run(self, on_step):
        running = []
        while not self.stopped:
            while generation := self._next(wait=not running):
                running.append(generation)
            time.sleep(self.step_seconds)
            for generation in running:
                if not generation.over:
                    generation.add(_next_token(generation))
            running = [generation for generation in running if not generation.over]
            on_step()


def _next_token(generation):
    plan, index = generation.plan, len(generation.token_ids)
    prompt = bytes(token for token in plan.prompt_ids[:200] if token != END)
    if prompt.startswith(b"say:"):
        return [*prompt[4:], END][min(index, len(prompt) - 4)]
    if index >= 2:
        if b"!kill" in prompt:
            os.kill(os.getpid(), signal.SIGKILL)
        if b"!fatal" in prompt:
            raise RuntimeError("the device is lost")
        if b"!hang" in prompt:
            threading.Event().wait()
        if b"!fail" in prompt:
            return EngineError("the model failed on this job")
    return _script()[_script().index(b" ", plan.sampling.seed % 5000) + index]


def load(settings):
    """The model's name stands for its weights."""
    print("loading", file=sys.stderr, flush=True)
    time.sleep(float(os.environ.get("SCRIPTED_LOAD_SECONDS", 0)))
    step_seconds = float(os.environ.get("SCRIPTED_STEP_SECONDS", 0.01))
    engine = ScriptedEngine(settings.max_jobs or 8, settings.max_context or CONTEXT, step_seconds)
    facts = ModelFacts(settings.model, settings.model, "cpu", "float32", END + 1, frozenset([END]))
    return Runtime(facts, ByteRenderer(), engine)


if __name__ == "__main__":
    from lmworker.settings import Settings
    from lmworker.worker.celery_app import create_app

    worker = create_app(Settings.load({}), load).Worker(task_events=True)
    worker.start()
    sys.exit(worker.exitcode)
