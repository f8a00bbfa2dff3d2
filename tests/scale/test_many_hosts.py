import random
import re
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pyarrow.dataset
import pytest

from tapeduck.config import load_config
from tapeduck.wiring import archive_for
from tests.support import corpus
from tests.support.processes import TAPEDUCK
from tests.support.traffic import EPOCH, chat, record

pytestmark = [pytest.mark.scale, pytest.mark.timeout(600)]

HOSTS = ("web-1", "web-2", "web-3")
GUIDE = Path(__file__).parents[2] / "docs" / "many-hosts.md"


@pytest.fixture
def turns(agent_conversations):
    """Real conversations over nine days, each turn taken by one of three hosts."""
    rng, exchanges = random.Random(3), {host: [] for host in HOSTS}
    for number, conversation in enumerate(agent_conversations):
        for turn, (messages, reply) in enumerate(corpus.turns(conversation)):
            at = EPOCH + timedelta(hours=2 * number, minutes=turn)
            exchanges[rng.choice(HOSTS)].append(
                chat(messages, reply, at=at, meta={"conversation": conversation["id"]})
            )
    for host, own in exchanges.items():
        record(archive_for(load_config(flags={"archive": host})), own)
    return exchanges


def test_hosts_that_are_killed_ship_each_call_once_to_a_bucket_and_it_merges(bucket, turns, archive, run):
    rng, place = random.Random(5), "s3://calls/prod"
    for host in HOSTS:
        arguments = ["ship", "--archive", host, "--to", place, "--host-name", host]
        for _ in range(3):
            with subprocess.Popen([*TAPEDUCK, *arguments], stdout=subprocess.PIPE) as shipper:
                shipper.stdout.readline()
                time.sleep(rng.uniform(0, 0.15))  # somewhere in its next file
                shipper.kill()
        run(*arguments)
    sent = {one.call_id: one for own in turns.values() for one in own}
    shipped = pyarrow.dataset.dataset("calls/prod", filesystem=bucket, partitioning="hive").to_table(
        ["call_id"]
    )
    assert sorted(shipped["call_id"].to_pylist()) == sorted(sent)

    assert run("import", place).stdout.startswith("Imported 1,381 calls")
    assert run("import", place).stdout.startswith("Imported 0 calls from 0 files")
    assert {call.call_id: call.request for call in archive.calls()} == {
        key: one.request for key, one in sent.items()
    }
    roots = "SELECT count(*), count(DISTINCT conversation_id) FROM calls WHERE parent_call_id IS NULL"
    assert archive.query(roots).rows == [(100, 100)]
    assert archive.query("FROM findings WHERE severity <> 'info'").rows == []


def test_a_wrong_key_or_bucket_is_named_and_loses_nothing(bucket, archive, run):
    record(archive, [chat([{"role": "user", "content": "Hi"}])])
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "Cannot use s3://calls/x" in run("ship", "--to", "s3://calls/x", status=1, env=wrong).stderr
    assert "bucket does not exist" in run("import", "s3://absent/x", status=1).stderr
    assert "nothing at s3://calls/x" in run("import", "s3://calls/x", status=1).stderr
    assert run("ship", "--to", "s3://calls/x").stdout.startswith("Shipped 1 call")


def test_the_spark_program_in_the_docs_runs_on_shipped_files(turns, run, monkeypatch):
    for host in HOSTS:
        run("ship", "--archive", host, "--to", "share", "--host-name", host)
    program = re.search(r"```python\n(from pyspark.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    counts = {host: len(own) for host, own in turns.items()}
    checks = f"""
assert calls.count() == calls.select("call_id").distinct().count() == 1381
assert dict(daily.groupBy("host").sum("calls").collect()) == {counts}
assert refunds.count() > 0
assert calls.where("sha2(request, 256) = request_sha256").count() == 1381
"""
    local = "--master local[2] --conf spark.ui.enabled=false --conf spark.driver.bindAddress=127.0.0.1"
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", f"{local} --conf spark.driver.host=127.0.0.1 pyspark-shell")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("SPARK_LOCAL_HOSTNAME", "localhost")
    program = program.replace("/mnt/llm-calls", str(Path("share").resolve()))
    subprocess.run([sys.executable, "-c", program + checks], check=True)
