"""The parts of a prompt that are not computed from its ids: its pictures."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from lmworker.protocol.plan import PictureRange
from lmworker.runtime.engines.batched.pages import PageTable
from lmworker.runtime.engines.batched.pictures import PlacedPicture, add_geometry, with_pictures
from lmworker.runtime.engines.batched.runner import PictureRows, Runner
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.generation import Generation

if TYPE_CHECKING:
    from lmworker.runtime.vision.tower import Tower

_MAX_RECENT_BYTES = 2**28


class PromptInputs:
    """Embeds pictures, once a sequence has paused for them.

    A sequence pauses only where the prefix cache has left it, so no work is done twice.
    """

    def __init__(self, runner: Runner, table: PageTable, tower: "Tower | None") -> None:
        self._runner = runner
        self._table = table
        self._tower = tower
        self._embedded = WeakKeyDictionary[Sequence, list[PlacedPicture]]()
        """They stay in main memory until their sequence ends, in case it is preempted."""
        self._recent: OrderedDict[tuple[str, str], PictureRows] = OrderedDict()
        """Rows by salt and digest. The prefix cache rarely has a picture's last page."""

    def sequence_for(self, generation: Generation) -> Sequence:
        """A job's sequence, with a pause for its saved prefix and for each picture."""
        plan = generation.plan
        max_length = len(plan.prompt_ids) + plan.max_tokens
        sequence = Sequence(plan.prompt_ids + generation.token_ids, plan.cache_salt, max_length)
        sequence.adapter = generation.adapter
        if plan.pictures:
            sequence.hash_as(plan.marked_ids())
        if generation.saved_prefix:
            sequence.pauses.append((0, generation.saved_prefix.tokens))
        for where, picture in zip(plan.pictures, generation.pictures, strict=True):
            assert picture.geometry
            add_geometry(sequence, where.start, where.end, picture.geometry)
            sequence.pauses.append((where.start, where.end))
        return sequence

    def awaited_picture(self, sequence: Sequence, generation: Generation) -> PictureRange | None:
        """The picture that a paused sequence waits for. None if it waits for its saved prefix."""
        saved = generation.saved_prefix
        if saved and sequence.computed < saved.tokens:
            return None
        for picture in generation.plan.pictures:
            if picture.start <= sequence.computed < picture.end:
                return picture
        return None

    def embed(
        self,
        sequence: Sequence,
        generation: Generation,
        picture: PictureRange,
        between_layers: Callable[[], None],
    ) -> None:
        """Get a picture's rows, and lift the sequence's pause there."""
        assert self._tower
        plan = generation.plan
        key = (plan.cache_salt, picture.digest)
        rows = self._recent.pop(key, None)
        if rows is None:
            pixels = generation.pictures[plan.pictures.index(picture)]
            ids = plan.prompt_ids[picture.start : picture.end]
            rows = self._tower.embed(pixels, ids, between_layers)
        if self._table.prefix_cache:
            self._recent[key] = rows
        while sum(map(_bytes_of, self._recent.values())) > _MAX_RECENT_BYTES:
            self._recent.popitem(last=False)
        self._embedded.setdefault(sequence, []).append(PlacedPicture(picture.start, rows))
        sequence.pauses.remove((picture.start, picture.end))

    def forward(self, spans: list[Span]) -> torch.Tensor:
        """Run a forward pass, in which each picture's rows replace its ids."""
        if not self._embedded:
            return self._runner.run(spans)
        return self._runner.run(*with_pictures(spans, self._embedded))


def _bytes_of(rows: PictureRows) -> int:
    return sum(field.nbytes for field in rows if isinstance(field, torch.Tensor))
