import pytest

from tapeduck.cli.main import main


@pytest.fixture
def execute(capfd, monkeypatch):
    """Runs `exec` in this process, which saves its start. Returns what it and the program wrote."""

    def execute(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["tapeduck", "exec", *map(str, arguments)])
        monkeypatch.setattr("os.umask", lambda mask: 0o022)
        with pytest.raises(SystemExit) as ended:
            main()
        done = capfd.readouterr()
        assert ended.value.code == status, done
        return done

    return execute
