"""How the cache's tables are encoded."""

import pytest
from support import kernel, op, write

import stepscope
from stepscope.store import parquet
from stepscope.trace import beside
from stepscope.trace.schema import HOST_EVENTS
from stepscope.trace.sql import connect, literal


@pytest.mark.heavy
def test_texts_that_are_stored_as_enums_come_back_the_same_from_one_thread_or_two(tmp_path, monkeypatch):
    names = ["", "a\0b", "it's", "数据", "A", "a"]
    events = [each(name, number, 1) for number, name in enumerate(names) for each in (op, kernel)]
    ranks = [each | {"args": each.get("args", {}) | {"rank": rank}} for rank in (0, 1) for each in events]
    found = []
    for name, many in (("few", 10**9), ("many", 0)):
        monkeypatch.setattr(parquet, "_MANY_EVENTS", many)
        monkeypatch.setattr(beside, "_LEAST_EVENTS", many)
        run = stepscope.load(write(tmp_path / name, ranks))
        found.append([run.sql(f"FROM {table} ORDER BY rank, id") for table in ("host_events", "device_events")])
    assert found[0] == found[1] and [len(rows) for rows in found[0]] == [12, 12]


def test_a_column_of_much_text_is_not_made_an_enum():
    with connect() as connection:
        texts = (f"'a' AS {each.name}" for each in HOST_EVENTS.read_columns if each.name != "name")
        connection.execute(
            f"CREATE TABLE sorts AS SELECT repeat('n', 99) || range AS name, {', '.join(texts)} FROM range(20000)"
        )
        parquet.number_texts(connection, HOST_EVENTS, "sorts", 10**6)
        assert connection.execute("SELECT DISTINCT typeof(name), typeof(kind)[:4] FROM sorts").fetchall() == [
            ("VARCHAR", "ENUM")
        ]


def test_doubles_are_stored_in_an_encoding_that_every_duckdb_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    samples = [{"ph": "C", "name": "power", "pid": 10, "ts": n, "args": {"value": n / 7}} for n in range(5000)]
    run = stepscope.load(write(tmp_path / "t.json", [op("a", 0, 9), *samples]))
    assert list(run.sql("SELECT value FROM counters ORDER BY time_ns")) == [(n / 7,) for n in range(5000)]
    with connect() as connection:
        stored = f"parquet_metadata({literal(tmp_path / 'cache/*/*/counters.parquet')})"
        assert connection.execute(f"SELECT encodings FROM {stored} WHERE type = 'DOUBLE'").fetchall() == [("PLAIN",)]
