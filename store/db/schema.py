"""The tables, their numbered migrations, and the views that add the tail to them.

Migration N is the files in sql/migrations/000N/, and brings an archive to format N. A released one
never changes. Views hold no data, so they are simply made again whenever their text changes.
"""

import glob
from functools import cache
from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from tapeduck.store.folder import FORMAT_VERSION

Columns = dict[str, str]

_SQL = files("tapeduck.store.db") / "sql"
_NOT_IN_TAIL = ("migrations", "installed_views")
_FIRST_VIEWS = "calls.sql"


def memory_connection() -> DuckDBPyConnection:
    """An empty database that installs nothing and so contacts nobody."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})


def version_of(connection: DuckDBPyConnection) -> int:
    try:
        rows = connection.execute("SELECT max(format) FROM store.migrations").fetchall()
    except duckdb.CatalogException:
        return 0
    return int(rows[0][0] or 0)


def migrate(connection: DuckDBPyConnection) -> None:
    """Brings the current database to the present format. Each migration is one transaction."""
    for version in range(version_of(connection) + 1, FORMAT_VERSION + 1):
        connection.begin()
        connection.execute("CREATE SCHEMA IF NOT EXISTS store")
        connection.execute(
            "CREATE TABLE IF NOT EXISTS store.migrations (format INTEGER, applied_at TIMESTAMPTZ)"
        )
        for text in _scripts(_SQL / "migrations" / f"{version:04d}"):
            connection.execute(text)
        connection.execute("INSERT INTO store.migrations VALUES (?, now())", [version])
        connection.commit()


@cache
def tables() -> dict[str, Columns]:
    """The name and type of each column of each table that the tail feeds."""
    with memory_connection() as connection:
        migrate(connection)
        rows = connection.execute(
            "SELECT table_name, column_name, data_type FROM duckdb_columns() "
            "WHERE schema_name = 'store' ORDER BY table_name, column_index"
        ).fetchall()
    found: dict[str, Columns] = {}
    for table, column, kind in rows:
        if table not in _NOT_IN_TAIL:
            found.setdefault(table, {})[column] = kind
    return found


@cache
def tail_columns() -> Columns:
    """A tail file has the columns of all tables. `part` names the table that a row is for."""
    columns = {"part": "VARCHAR"}
    for table, own in tables().items():
        for name, kind in own.items():
            if columns.setdefault(name, kind) != kind:
                raise AssertionError(f"{table}.{name} is {kind}, but {columns[name]} in another table")
    return columns


def script(name: str) -> str:
    return (_SQL / name).read_text(encoding="utf-8")


def column_list(columns: Columns) -> str:
    return ", ".join(f'"{name}"' for name in columns)


def literal(text: str | Path) -> str:
    """For the few places where DuckDB cannot bind a value: ATTACH, and the text of a view."""
    return "'" + str(text).replace("'", "''") + "'"


def views_are_current(connection: DuckDBPyConnection, tail: Path | None) -> bool:
    installed = connection.execute("SELECT fingerprint, tail FROM store.installed_views").fetchall()
    return installed == [(_fingerprint(), tail and str(tail))]


def install_views(connection: DuckDBPyConnection, tail: Path | None) -> None:
    """Makes the stored views read this tail folder, or the tables alone."""
    if views_are_current(connection, tail):
        return
    connection.begin()
    create_views(connection, "store", tail)
    connection.execute("DELETE FROM store.installed_views")
    connection.execute(
        "INSERT INTO store.installed_views VALUES (?, ?)", [_fingerprint(), tail and str(tail)]
    )
    connection.commit()


def create_views(connection: DuckDBPyConnection, source: str, tail: Path | None) -> None:
    """Creates the views in the current database, over the tables in the schema `source`."""
    for table, columns in tables().items():
        rows = f"SELECT {column_list(columns)} FROM {source}.{table}"
        if tail is not None:
            rows += f" UNION ALL {_tail_rows(table, source, tail)}"
        connection.execute(f"CREATE OR REPLACE VIEW store.all_{table} AS {rows}")
    for text in _scripts(_SQL / "views"):
        connection.execute(text)


def _tail_rows(table: str, source: str, tail: Path) -> str:
    # An empty glob has no columns, so an empty query supplies them. A file that the tables took is
    # still here only if the archiver died before deleting it; its batch number keeps it out.
    pattern = literal(f"{glob.escape(str(tail))}/*.parquet")
    return f"""
        SELECT {column_list(tables()[table])} FROM (
            SELECT NULL::VARCHAR AS part, NULL::BIGINT AS file_batch, * FROM {source}.{table} WHERE false
            UNION ALL BY NAME
            FROM read_parquet({pattern}, allow_empty = true, hive_partitioning = false)
        )
        WHERE part = '{table}' AND file_batch > (SELECT coalesce(max(batch), 0) FROM {source}.progress)"""


@cache
def _fingerprint() -> str:
    return sha256("".join([str(FORMAT_VERSION), *_scripts(_SQL / "views")]).encode()).hexdigest()[:16]


def _scripts(folder: Traversable) -> list[str]:
    """The other files may build on calls.sql."""
    found = sorted(folder.iterdir(), key=lambda file: (file.name != _FIRST_VIEWS, file.name))
    return [file.read_text(encoding="utf-8") for file in found if file.name.endswith(".sql")]
