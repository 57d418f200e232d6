"""A stage that runs beside the rest of the work."""

import pytest

from stepscope.trace import beside
from stepscope.trace.sql import connect, quiet_cursor


def test_ctrl_c_ends_the_stages_query_too(monkeypatch):
    monkeypatch.setattr(beside, "cores", lambda: 2)

    def endless():
        cursor.execute("SELECT sum(hash(number)) FROM range(1000000000000) AS numbers(number)").fetchall()

    with (
        pytest.raises(KeyboardInterrupt),
        connect() as connection,
        quiet_cursor(connection) as cursor,
        beside.beside(10**9, endless, cursor),
    ):
        raise KeyboardInterrupt
