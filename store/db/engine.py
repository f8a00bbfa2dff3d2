"""DuckDB's engine. Starting one takes fifty times as long as a small query, so it is used again.

Each use finds it as new: no file attached, an empty database `memory`, and the usual settings. An engine
is closed instead if its use ended in an error, or ran a user's statement that may have changed it.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import duckdb
from duckdb import DuckDBPyConnection

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,  # or an idle engine would hold on to the tail files that it read
}
_KEPT = "kept_"

_idle: deque[DuckDBPyConnection] = deque(maxlen=2)  # one use may begin inside another
_adjusted: dict[DuckDBPyConnection, set[str]] = {}
"""The settings to put back, for each use whose engine can be kept. To list them all is slow."""
os.register_at_fork(before=_idle.clear)  # a child would get the engines without their threads


@contextmanager
def memory_connection(*, stays_empty: bool = False) -> Iterator[DuckDBPyConnection]:
    """An empty database that installs nothing and so contacts nobody. What it attaches is closed with it.

    A use that only works in files says that it `stays_empty`, which saves making it anew.
    """
    try:
        engine = _idle.pop()
    except IndexError:
        engine = duckdb.connect(config=_CONFIG)
    connection, is_reusable = engine.cursor(), False
    _adjusted[connection] = set()
    try:
        with connection:
            connection.execute("USE memory")  # DuckDB would begin in the oldest, which may be a kept one
            yield connection
        is_reusable = connection in _adjusted and _clear(engine, _adjusted[connection], stays_empty)
    finally:
        _adjusted.pop(connection, None)
        if is_reusable:
            _idle.append(engine)
        else:
            engine.close()


def adjust(connection: DuckDBPyConnection, **settings: str | int) -> None:
    """Changes settings of the whole engine, until this use ends."""
    _adjusted.get(connection, set()).update(settings)
    for name, value in settings.items():
        connection.execute(f"SET {name} = ?", [value])


def beware_of(connection: DuckDBPyConnection, sql: str) -> None:
    """Call it before running SQL that may be a user's, which can set or create anything."""
    if any(one.type != duckdb.StatementType.SELECT for one in connection.extract_statements(sql)):
        _adjusted.pop(connection, None)


def use_kept(connection: DuckDBPyConnection, key: str, fill: Callable[[], None]) -> None:
    """Switches to a database in memory that outlasts this use. It is filled anew only for another key."""
    name, attached = _KEPT + key, _databases(connection)
    connection.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {name}; USE {name}")
    if name not in attached:
        _detach(connection, [other for other in attached if other.startswith(_KEPT)])
        fill()


def _clear(engine: DuckDBPyConnection, settings: set[str], is_empty: bool) -> bool:
    """Returns whether it is now as new."""
    with suppress(duckdb.Error), engine.cursor() as cursor:
        used = [name for name in _databases(cursor) if not name.startswith(_KEPT)]
        if is_empty:
            cursor.execute("USE memory")
            _detach(cursor, [name for name in used if name != "memory"])
        else:
            cursor.execute("ATTACH ':memory:' AS aside; USE aside")  # the current one cannot be detached
            _detach(cursor, used)
            cursor.execute("ATTACH ':memory:' AS memory; USE memory; DETACH aside")
        for name in settings:
            cursor.execute(f"RESET {name}")
        return True
    return False


def _databases(connection: DuckDBPyConnection) -> list[str]:
    found = connection.execute("SELECT database_name FROM duckdb_databases() WHERE NOT internal")
    return [name for (name,) in found.fetchall()]


def _detach(connection: DuckDBPyConnection, names: list[str]) -> None:
    for name in names:
        connection.execute(f"DETACH {name}")
