"""The program gets the terminal and each signal once, and nothing outlives the command."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

from tests.exec.support import program
from tests.support.processes import TAPEDUCK, is_alive, wait_for
from tests.support.traffic import record

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs what only Linux tells of a process")

SIGNAL_LOG = """
helper = subprocess.Popen(["sh", "-c", "trap '' INT USR1; echo; exec sleep 100"], stdout=subprocess.PIPE)
helper.stdout.readline()
log = open("signals", "w", buffering=1)
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print(signal.Signals(number).name, file=log))
print(helper.pid, os.getpid(), oct(os.umask(0)), os.isatty(0), file=log)
"""
TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


def logged(count):
    """The words in the program's log, once it has this many lines."""
    log = Path("signals")
    wait_for(lambda: log.exists() and log.read_text().count("\n") >= count)
    return log.read_text().split()


def heed_ctrl_c():
    """A shell makes its background jobs ignore it, and the tests may be one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def launch(gateway):
    started = []

    def launch(code, before=(), **options):
        command = [*before, *TAPEDUCK, "exec", "--upstream", gateway.url, *program(code)]
        started.append(subprocess.Popen(command, umask=0o027, preexec_fn=heed_ctrl_c, **options))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def test_signals_and_the_status_pass_and_nothing_is_left(launch, archive):
    wrapper = launch(SIGNAL_LOG + "ask('Hi'); log.write('asked\\n'); time.sleep(100)", start_new_session=True)
    helper, _, umask, _, _ = logged(2)
    os.killpg(wrapper.pid, signal.SIGINT)
    logged(3)
    wrapper.send_signal(signal.SIGUSR1)
    assert logged(4)[5:] == ["SIGINT", "SIGUSR1"]
    wrapper.terminate()
    assert (wrapper.wait(60), umask) == (128 + signal.SIGTERM, "0o27")
    assert not is_alive(helper)
    assert archive.query("SELECT reply_text FROM calls").rows == [("Hello.",)]


@on_linux
def test_on_a_terminal_it_reads_the_keyboard_and_gets_one_ctrl_c(launch):
    keyboard, terminal = pty.openpty()
    with closing(os.fdopen(keyboard, "wb", 0)) as keys:
        wrapper = launch(
            SIGNAL_LOG + "sys.exit(int(input()))",
            before=[sys.executable, "-c", TAKE_TERMINAL],
            stdin=terminal,
        )
        os.close(terminal)
        helper, _, _, is_terminal = logged(1)
        keys.write(b"\x03")
        logged(2)
        wrapper.send_signal(signal.SIGUSR1)
        assert logged(3)[4:] == ["SIGINT", "SIGUSR1"]
        wrapper.send_signal(signal.SIGINT)
        assert logged(4)[6:] == ["SIGINT"]
        keys.write(b"5\n")
        assert (wrapper.wait(60), is_terminal) == (5, "True")
    assert not is_alive(helper)


@on_linux
def test_the_program_dies_with_a_killed_command_and_its_calls_stay(launch, archive):
    code = "ask('Hi'); open('signals', 'w').write(f'{os.getpid()}\\n'); time.sleep(100)"
    wrapper = launch(code, start_new_session=True)
    [pid] = logged(1)
    wrapper.kill()
    wait_for(lambda: not is_alive(pid))
    archive.catch_up()
    assert archive.query("SELECT reply_text FROM calls").rows == [("Hello.",)]


@on_linux
def test_the_second_process_ends_with_a_killed_command_and_is_not_missed_if_killed(launch, archive):
    def waiting_run():
        Path("signals").unlink(missing_ok=True)
        code = "ask('Hi'); open('signals', 'w').write(f'{os.getpid()}\\n'); sys.exit(int(input()))"
        wrapper = launch(code, start_new_session=True, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        [pid] = logged(1)
        [second] = set(Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().split()) - {pid}
        return wrapper, int(second)

    wrapper, second = waiting_run()
    wrapper.kill()
    wrapper.communicate(timeout=60)
    wait_for(lambda: not is_alive(second))

    wrapper, second = waiting_run()
    os.kill(second, signal.SIGKILL)
    _, said = wrapper.communicate(b"5\n", timeout=60)
    assert (wrapper.returncode, said.partition(b",")[0]) == (5, b"tapeduck: recorded 1 call")
    assert archive.query("SELECT reply_text FROM calls").rows == [("Hello.",)] * 2


def test_an_archive_of_a_newer_format_is_refused_before_the_program_starts(launch, archive):
    record(archive, [])
    with duckdb.connect(archive.folder.database) as connection:
        connection.execute("INSERT INTO store.migrations VALUES (99, now())")
    wrapper = launch("open('ran', 'w')", stderr=subprocess.PIPE, text=True)
    _, said = wrapper.communicate(timeout=60)
    assert re.fullmatch(r"Error: .*format 99.*\n", said)
    assert not Path("ran").exists()


def test_a_long_lived_programs_calls_are_archived_as_it_goes(execute, gateway, monkeypatch):
    monkeypatch.setattr("tapeduck.exec.recording._ARCHIVER_DELAY_SECONDS", 0)
    code = """
ask("Hi")
for _ in range(3000):
    if "caught_up_at" in str(os.path.exists(report := "archive/run/archiver.json") and open(report).read()):
        print(json.load(open(report))["pid"])
        break
    time.sleep(0.02)"""
    done = execute("--upstream", gateway.url, *program(code))
    assert not is_alive(int(done.out))
    assert [line.partition(" ")[0] for line in done.err.splitlines()] == ["tapeduck:"] * 2


def test_the_program_need_not_wait_for_aiohttp_or_duckdb_to_load():
    code = "import sys, tapeduck.cli.commands.exec_job; print({'aiohttp', 'duckdb'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", code]) == b"set()\n"


def test_a_call_is_recorded_though_its_program_was_gone_before_the_proxy_was_up(launch, archive):
    code = """
import http.client
sent = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
body = json.dumps({"messages": [{"role": "user", "content": "Bye"}]})
sent.request("POST", "/v1/chat/completions", body)"""
    assert launch(code).wait(60) == 0
    assert [call.messages[0].text for call in archive.calls()] == ["Bye"]


def test_if_the_proxy_cannot_start_calls_are_refused_and_do_not_wait(execute, gateway, monkeypatch):
    def fail(*arguments):
        raise OSError("No proxy")

    monkeypatch.setattr("tapeduck.serve.worker.running_worker", fail)
    done = execute("--upstream", gateway.url, *program("ask('Hi')"), status=1)
    assert re.search(r"Connection (refused|reset).*\nError: No proxy\n$", done.err)


def test_a_fault_in_tls_is_found_before_the_program_starts(execute, gateway, monkeypatch):
    monkeypatch.setenv("SSLKEYLOGFILE", "no/such/folder")
    done = execute("--upstream", gateway.url, *program("print('ran')"), status=1)
    assert (done.out, "no/such/folder" in done.err) == ("", True)


def test_the_status_passes_though_the_caller_ignores_sigchld(launch):
    ignoring = (
        "import os, sys; from signal import *; signal(SIGCHLD, SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    )
    code = "sys.exit(7 if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN else 8)"
    assert launch(code, [sys.executable, "-c", ignoring]).wait(60) == 7


def test_the_status_passes_though_the_archive_cannot_be_written(launch):
    limited = ["/bin/sh", "-c", 'ulimit -f 16; exec "$@"', "sh"]
    wrapper = launch("ask('Hi'); sys.exit(5)", limited, stderr=subprocess.PIPE, text=True)
    assert "cannot be read just now" in wrapper.communicate(timeout=60)[1]
    assert wrapper.returncode == 5
