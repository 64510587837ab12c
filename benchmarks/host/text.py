"""What the stand-in model says: English prose, from a place that the job's seed chooses."""

from pydoc_data.topics import topics

import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 128
LONGEST_ANSWER = 1536
SEEDS = 2048
_STRIDE = 53


class Text:
    """Python's language reference, which repeats itself about as often as an answer does."""

    def __init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
        words = " ".join(topics.values()).split()
        self._ids = self.tokenizer.encode(" ".join(words), verbose=False)

    def prompt(self, seed):
        start = self._start(seed)
        return self._ids[start - PROMPT_TOKENS : start]

    def answer(self, seed, tokens=LONGEST_ANSWER):
        start = self._start(seed)
        return self._ids[start : start + tokens]

    def _start(self, seed):
        room = len(self._ids) - PROMPT_TOKENS - LONGEST_ANSWER
        return PROMPT_TOKENS + seed * _STRIDE % room
