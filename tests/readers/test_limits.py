import gzip
import json

import pytest
from support import kinds, op, report_of, sql, write

import stepscope
from stepscope.readers import limits


@pytest.mark.parametrize("place", [0, 1], ids=["fast path", "slow path"])
@pytest.mark.parametrize(("depth", "kept"), [(98, 2), (99, 1), (200_000, 1)])
@pytest.mark.heavy
def test_an_event_nested_past_the_limit_is_left_out_and_counted(tmp_path, depth, kept, place):
    events = [op('brackets in a name \\" ' + "[" * 300, 0, 1)]
    events.insert(place, op("deep", 0, 1, args={"Input Dims": 777}))
    path = write(tmp_path / "t.json", events)
    path.write_text(path.read_text().replace("777", "[" * depth + "]" * depth))
    assert sql(path, "SELECT count(*) FROM host_events") == [(kept,)]
    assert ("lost_events" in kinds(report_of(path))) == (kept == 1)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    path = write(tmp_path / "t.json", [op("a", 0, 1)])
    with path.open("r+b") as file:
        file.truncate(limits.MAX_TEXT_BYTES + (1 << 30))
    with pytest.raises(stepscope.StepscopeError, match="about 257 GB of text, and the limit is 256 GB"):
        stepscope.load(path)


def test_gzip_data_is_refused_by_what_it_will_come_to(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JUDGED_FROM_BYTES", 1 << 20)
    (tmp_path / "bomb").write_bytes(gzip.compress(b'{"traceEvents": [' + b" " * (20 << 20)))
    with pytest.raises(stepscope.StepscopeError, match="expands over 500 times"):
        stepscope.load(tmp_path / "bomb")

    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 3 << 20)
    (tmp_path / "long").write_bytes(gzip.compress(json.dumps([op("a", n, 1) for n in range(50_000)]).encode(), 1))
    with pytest.raises(stepscope.StepscopeError, match="the limit is"):
        stepscope.load(tmp_path / "long")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\x80\x04K\x01.", "a pickle"), (b"PK\x03\x04", "zip archive"), (b"version https://git-lfs", "git lfs pull")],
)
def test_a_file_of_another_kind_is_called_by_its_name(tmp_path, content, cause):
    (tmp_path / "t.json").write_bytes(content)
    with pytest.raises(stepscope.StepscopeError, match=cause):
        stepscope.load(tmp_path / "t.json")
