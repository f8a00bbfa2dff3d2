from tapeduck.store.db import schema
from tapeduck.store.db.engine import memory_connection


def traces(root, text):
    """The files under `root` that hold the text: in their bytes, or in any row once decompressed."""
    files = filter(lambda path: path.is_file(), root.rglob("*"))
    return [str(file.relative_to(root)) for file in files if text.encode() in file.read_bytes() + _rows(file)]


def _rows(file):
    if file.suffix not in (".parquet", ".duckdb"):
        return b""
    with memory_connection() as db:
        if file.suffix == ".parquet":
            return repr(db.read_parquet(str(file)).fetchall()).encode()
        db.execute(f"ATTACH {schema.literal(file)} AS found (READ_ONLY)")
        tables = [db.execute(f"FROM found.store.{table}").fetchall() for table in schema.tables()]
        return repr(tables).encode()
