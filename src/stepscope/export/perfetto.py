"""Writes the timeline in Perfetto's own format: a series of TracePacket messages."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable
from enum import IntEnum
from typing import BinaryIO

from stepscope.export.contents import Contents
from stepscope.export.protobuf import double, fixed64, message, number, pairs, text, varint
from stepscope.export.timeline import Canvas, Process, Row, Thread, Timeline, json_members
from stepscope.readers.exported.chrome import ARGUMENTS, DESCRIPTION
from stepscope.trace.notices import Notice
from stepscope.trace.schema import DEVICE_EVENTS, HOST_EVENTS

_BUFFER_BYTES = 1 << 20
_MAX_REMEMBERED = 50_000
_NUMBERS = ("correlation_id", "sequence_number")
"""Arguments that differ from range to range. All others repeat, so their encoding is remembered."""


class _Packet(IntEnum):
    TIMESTAMP, SEQUENCE, EVENT, INTERNED, FLAGS, TRACK = 8, 10, 11, 12, 13, 60


class _Track(IntEnum):
    UUID, NAME, PROCESS, THREAD, PARENT, COUNTER = 1, 2, 3, 4, 5, 8


class _Event(IntEnum):
    CATEGORY, ARGUMENT, TYPE, NAME, TRACK, VALUE, FLOW, ENDING_FLOW = 3, 4, 9, 10, 11, 44, 47, 48


class _Argument(IntEnum):
    NAME, BOOL, INT, DOUBLE, STRING = 1, 2, 4, 5, 17


class _Interned(IntEnum):
    CATEGORY, NAME, ARGUMENT_NAME, STRING = 1, 2, 3, 29


_BEGIN, _END, _SAMPLE = (number(_Event.TYPE, type) for type in (1, 2, 4))
_SEQUENCE = number(_Packet.SEQUENCE, 1)
_STATE_CLEARED = number(_Packet.FLAGS, 1)
_PACKET_TAG, _EVENT_TAG, _ARGUMENT_TAG = (message(field)[:-1] for field in (1, _Packet.EVENT, _Event.ARGUMENT))
_TIME_TAG = _SEQUENCE + number(_Packet.TIMESTAMP, 0)[:-1]
_FIRST_COUNTER = 1 << 32

_OWN_NAME = message(_Interned.ARGUMENT_NAME, number(1, 1), text(2, DESCRIPTION))
_OPENING = message(1, _SEQUENCE, _STATE_CLEARED) + message(1, _SEQUENCE, message(_Packet.INTERNED, _OWN_NAME))


def write_perfetto(contents: Contents, file: BinaryIO) -> Timeline:
    shift_ns = max(-contents.first_ns, 0)
    canvas = _Perfetto(file, shift_ns)
    timeline = Timeline(contents, canvas)
    for _ in timeline.draw():
        pass
    canvas.flush()
    if shift_ns:
        message = f"Perfetto drops what lies before time zero, so the whole timeline is {shift_ns:,} ns later."
        contents.remarks.append(Notice("times_shifted", message))
    return timeline


class _Perfetto(Canvas):
    def __init__(self, file: BinaryIO, shift_ns: int) -> None:
        self._file, self._shift_ns = file, shift_ns
        self._buffer = bytearray(_OPENING)
        self._pairs = pairs()
        self._iids = itertools.count(2)
        self._interned: dict[tuple[int, str], int] = {}
        self._descriptions: dict[tuple[str, str, str], bytes] = {}
        self._counters: dict[tuple[int, str], int] = {}
        self._number_heads = [self._argument(name, 0)[2:-1] for name in _NUMBERS]

    def flush(self) -> None:
        self._file.write(self._buffer)
        self._buffer.clear()

    def columns(self, on_device: bool) -> str:
        table = DEVICE_EVENTS if on_device else HOST_EVENTS
        members = json_members(column for column in ARGUMENTS[table] if column.name not in ("id", *_NUMBERS))
        if on_device:
            members += ["""'"phase":"' || phase || '"'""", "nullif(metrics[2:-2], '')"]
        numbers = "correlation_id, " + ("NULL" if on_device else "sequence_number")
        return f"kind, name, concat_ws(',', {', '.join(members)}), {numbers}, first_out, flows_out, flow_in"

    def declare_process(self, process: Process) -> None:
        self._track(process.pid, message(_Track.PROCESS, number(1, process.pid), text(6, process.name)))

    def declare_thread(self, thread: Thread) -> None:
        ids = number(1, thread.process.pid) + number(2, thread.tid)
        self._track(thread.tid, message(_Track.THREAD, ids, text(5, thread.name)))

    def draw_ranges(self, placed: Iterable[tuple[Thread, Row]]) -> None:
        """Perfetto orders packets of one time as the file does, so each end is written before what follows it."""
        lanes: dict[int, tuple[list[int], bytes, bytes]] = {}
        emit, descriptions = self._event, self._descriptions
        correlation_head, sequence_head = self._number_heads
        for thread, (_, start, end, kind, name, arguments, correlation, sequence, first_out, outs, flow_in) in placed:
            if thread.tid not in lanes:
                track = number(_Event.TRACK, thread.tid)
                lanes[thread.tid] = [], _BEGIN + track, _END + track
            ends, opening, closing = lanes[thread.tid]
            while ends and ends[-1] <= start:
                emit(ends.pop(), closing)
            ends.append(end)
            event = opening + (descriptions.get((kind, name, arguments)) or self._describe(kind, name, arguments))
            if correlation is not None:
                event += _ARGUMENT_TAG + varint(len(value := correlation_head + varint(correlation))) + value
            if sequence is not None:
                event += _ARGUMENT_TAG + varint(len(value := sequence_head + varint(sequence))) + value
            if outs:
                event += b"".join([fixed64(_Event.FLOW, flow) for flow in range(first_out, first_out + outs)])
            if flow_in:
                event += fixed64(_Event.ENDING_FLOW, flow_in)
            emit(start, event)
        for ends, _, closing in lanes.values():
            for end in reversed(ends):
                emit(end, closing)

    def draw_counter(self, process: Process, name: str, samples: Iterable[Row]) -> None:
        if (key := (process.pid, name)) not in self._counters:
            self._counters[key] = _FIRST_COUNTER + len(self._counters)
            unit = number(3, 3) if process.side == "memory" else b""  # bytes
            described = text(_Track.NAME, name) + number(_Track.PARENT, process.pid) + message(_Track.COUNTER, unit)
            self._track(self._counters[key], described)
        head = _SAMPLE + number(_Event.TRACK, self._counters[key])
        for _, time, value in samples:
            self._event(time, head + double(_Event.VALUE, value))

    def _event(self, time_ns: int, event: bytes) -> None:
        time_ns += self._shift_ns
        before, after = _frame(time_ns >> 28, len(event))
        table = self._pairs
        self._buffer += b"".join((before, table[time_ns & 0x3FFF], table[time_ns >> 14 & 0x3FFF], after, event))
        if len(self._buffer) > _BUFFER_BYTES:
            self.flush()

    def _packet(self, fields: bytes) -> None:
        self._buffer += message(1, _SEQUENCE, fields)

    def _track(self, uuid: int, fields: bytes) -> None:
        self._packet(message(_Packet.TRACK, number(_Track.UUID, uuid), fields))

    def _describe(self, kind: str, name: str, arguments: str) -> bytes:
        if len(self._descriptions) + len(self._interned) > _MAX_REMEMBERED:  # ids that were given out stay valid
            self._descriptions.clear()
            self._interned.clear()
        fields = [
            number(_Event.CATEGORY, self._intern(_Interned.CATEGORY, kind)),
            number(_Event.NAME, self._intern(_Interned.NAME, name)),
            *itertools.starmap(self._argument, json.loads("{" + arguments + "}").items()),
        ]
        self._descriptions[kind, name, arguments] = encoded = b"".join(fields)
        return encoded

    def _argument(self, name: str, value: str | float) -> bytes:
        if isinstance(value, str):
            encoded = number(_Argument.STRING, self._intern(_Interned.STRING, value))
        elif isinstance(value, int):
            encoded = number(_Argument.BOOL if isinstance(value, bool) else _Argument.INT, value)
        else:
            encoded = double(_Argument.DOUBLE, value)
        return message(_Event.ARGUMENT, number(_Argument.NAME, self._intern(_Interned.ARGUMENT_NAME, name)), encoded)

    def _intern(self, field: int, value: str) -> int:
        if (field, value) not in self._interned:
            self._interned[field, value] = iid = next(self._iids)
            self._packet(message(_Packet.INTERNED, message(field, number(1, iid), text(2, value))))
        return self._interned[field, value]


@functools.lru_cache(maxsize=4096)
def _frame(high_bits: int, event_bytes: int) -> tuple[bytes, bytes]:
    """An event's packet, around the four lowest bytes of its time. The rest changes only four times a second."""
    after = varint(high_bits) + _EVENT_TAG + varint(event_bytes)
    return _PACKET_TAG + varint(len(_TIME_TAG) + 4 + len(after) + event_bytes) + _TIME_TAG, after
