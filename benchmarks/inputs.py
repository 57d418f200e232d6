"""Large traces, made by repeating a real one in time with fresh ids. Its text keeps its layout."""

import gzip
import json
import re

_ID = (
    rb"correlation|External id|external id|Ev Idx|id|Sequence number|Seq|Python id|Python parent id|Record function id"
)
_NUMBER = re.compile(rb'("(ts|%s)":\s*|ProfilerStep#)(\d+)' % _ID)


class Template:
    def __init__(self, path):
        text = path.read_bytes()
        text = gzip.decompress(text) if text[:2] == b"\x1f\x8b" else text
        start = re.search(rb'"traceEvents"\s*:\s*\[', text).end()
        events, length = json.JSONDecoder(strict=False).raw_decode(text[start - 1 :].decode("latin-1"))
        self.head, self.tail, self.events = text[:start], text[start + length - 2 :], len(events)
        ranges = [event for event in events if event.get("ph") == "X" and event.get("cat") != "Trace"]
        first, last = min(each["ts"] for each in ranges), max(each["ts"] + each["dur"] for each in ranges)
        pieces = _NUMBER.split(text[start : start + length - 2].replace(b"%", b"%%"))
        self._format = b"".join(before + key + b"%d" for before, key in zip(pieces[::4], pieces[1::4], strict=False))
        self._format += pieces[-1]
        self._numbers, keys = list(map(int, pieces[3::4])), pieces[2::4]
        steps = [number for number, key in zip(self._numbers, keys, strict=True) if key is None] or [0]
        ids = max(number for number, key in zip(self._numbers, keys, strict=True) if key != b"ts") + 1
        strides = {b"ts": int(last - first) + 10, None: max(steps) - min(steps) + 1}
        # Zero stands for no id.
        self._strides = [strides.get(key, ids * (number > 0)) for number, key in zip(self._numbers, keys, strict=True)]

    def write(self, path, copies):
        with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
            file.write(self.head)
            for copy in range(copies):
                numbers = tuple(each + copy * step for each, step in zip(self._numbers, self._strides, strict=True))
                file.write(b"," * (copy > 0) + self._format % numbers)
            file.write(self.tail)
        return copies * self.events


def record(folder, **options):
    """A trace of this machine's CPU."""
    import torch

    import stepscope

    model = torch.nn.TransformerEncoderLayer(32, 2, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    with stepscope.Profiler(folder, "1:21", backend=stepscope.TorchBackend(**options), monitor=False) as profiler:
        for _ in range(21):
            model(torch.randn(8, 2, 32)).sum().backward()
            optimizer.step()
            profiler.step()
    return next(folder.glob("*/*.gz"))
