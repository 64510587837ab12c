"""Shares a pass out among torch's own OpenMP threads.

A pass is a series of phases, each of independent items. Every thread walks through all the
phases, and draws numbered tickets to learn which items are its own. So a slow core does less,
and no thread waits for another to arrive, only for an earlier phase's items to be finished.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from lmworker.runtime.engines.native.simd import Array, Memory, call, instruction, kernel

# A board has a row of two cache lines for each shared counter, then one for each thread.
_ROW = 16
_SEATED, _DRAWN, _FINISHED = (row * _ROW for row in range(3))
_FIRST_SEAT = 3
# A thread's row: its number, its item, its next ticket, the phase's first ticket, and how many
# items it has taken in this phase.
_NUMBER, _ITEM, _TICKET, _PHASE, _TAKEN = range(5)
_SPINS = 4000

Seat = tuple[Array, Array]
"""The board, and this thread's row of it."""


def new_board(threads: int) -> Array:
    """The counters for one pass."""
    return np.zeros((_FIRST_SEAT + threads, _ROW), np.int64)


def launcher() -> int:
    """The address of OpenMP's function that starts a team."""
    function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def on_every_thread(body: Callable[..., None]) -> Any:
    """A primitive `(launcher, threads, argument)` that has each thread call a kernel."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, threads, argument = values
        compiled = body.get_compile_result(types.void(signature.args[2]))  # type: ignore[attr-defined]
        context.add_linking_libs([compiled.library])
        shared = cgutils.alloca_once_value(builder, argument)
        entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "member")
        entry.linkage = "internal"
        inside = ir.IRBuilder(entry.append_basic_block())
        given = [inside.load(entry.args[0])]
        context.call_internal_no_propagate(inside, compiled.fndesc, compiled.signature, given)
        inside.ret_void()
        passed = [entry, shared, builder.trunc(threads, cgutils.int32_t), cgutils.int32_t(0)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(address, kind.as_pointer()), passed)

    def launch(_: Any, address: Any, threads: Any, argument: Any) -> Any:
        return types.void(address, threads, argument), generate

    return intrinsic(launch)


@kernel
def sit(board: Array) -> Seat:
    """Join the pass."""
    number = _add(board, _SEATED, 1)
    own = board[_FIRST_SEAT + number]
    own[_NUMBER], own[_TICKET] = number, _add(board, _DRAWN, 1)
    return board, own


@kernel
def number(seat: Seat) -> int:
    """Which thread this is, from 0."""
    return int(seat[1][_NUMBER])


@kernel
def take(seat: Seat, items: int) -> bool:
    """Take an item of a phase of `items`. If none is left, move on to the next phase."""
    board, own = seat
    own[_ITEM] = upcoming(seat)
    if own[_ITEM] >= items:
        if own[_TAKEN]:
            _add(board, _FINISHED, own[_TAKEN])
        own[_PHASE], own[_TAKEN] = own[_PHASE] + items, 0
        return False
    spins = 0
    while not own[_TAKEN] and _read(board, _FINISHED) < own[_PHASE]:
        spins += 1
        if spins < _SPINS:
            _pause(spins)
        else:
            _sleep(spins)
    own[_TICKET], own[_TAKEN] = _add(board, _DRAWN, 1), own[_TAKEN] + 1
    return True


@kernel
def taken(seat: Seat) -> int:
    """The item just taken."""
    return int(seat[1][_ITEM])


@kernel
def upcoming(seat: Seat) -> int:
    """The item after the one just taken. It is drawn early so that it can be prefetched."""
    return int(seat[1][_TICKET] - seat[1][_PHASE])


@instruction(types.int64)
def _add(builder: Any, board: Memory, index: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", board.at(index, amount.type), amount, "acq_rel")


@instruction(types.int64)
def _read(builder: Any, board: Memory, index: Any) -> Any:
    return builder.load_atomic(board.at(index, index.type), "acquire", 8)


@instruction(types.void)
def _pause(builder: Any, _: Any) -> None:
    call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _sleep(builder: Any, _: Any) -> None:
    """Leave this core to the thread that is waited for, which has probably lost its own."""
    call(builder, "usleep", cgutils.int32_t, cgutils.int32_t(1))
