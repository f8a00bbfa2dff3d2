import duckdb

from tapeduck.store.db import schema


def traces(root, text):
    """The files under `root` that hold the text: in their bytes, or in any row once decompressed."""
    found = []
    for file in filter(lambda path: path.is_file(), root.rglob("*")):
        content = file.read_bytes()
        with duckdb.connect() as db:
            if file.suffix == ".parquet":
                content += repr(db.read_parquet(str(file)).fetchall()).encode()
            elif file.suffix == ".duckdb":
                db.execute(f"ATTACH {schema.literal(file)} AS found (READ_ONLY)")
                for table in schema.tables():
                    content += repr(db.sql(f"FROM found.store.{table}").fetchall()).encode()
        if text.encode() in content:
            found.append(str(file.relative_to(root)))
    return found
