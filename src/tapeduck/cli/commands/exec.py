import json
import sys
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tapeduck.cli.commands.replay_flags import text_file
from tapeduck.cli.options import Caller, Site, selection_options, site_options
from tapeduck.store.errors import UsageError

if TYPE_CHECKING:
    from tapeduck.store.selection import Selection

_THE_ARCHIVE = "\0"
"""The value of a bare --playback, which no file can be named."""
_FORK_FLAGS = ("model", "system_prompt", "reply")
_PLAYBACK_FLAGS = ("fork_at", "calibrate", "ignore", "mask", "reuse", "pace")


def _reply(context: click.Context, option: click.Parameter, path: str | None) -> str | dict[str, Any] | None:
    """A .json file holds a message or a response. Any other is the reply's text, even if that is JSON."""
    if (text := text_file(context, option, path)) is None or not str(path).lower().endswith(".json"):
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{path} is not JSON: {error}.") from None
    from tapeduck.wire.registry import REPLY_FIELDS

    if not isinstance(value, dict) or value.keys().isdisjoint({"content", "tool_calls", *REPLY_FIELDS}):
        raise click.BadParameter(
            f'{path} should hold a message, with "content" or "tool_calls", or a whole response. '
            "Put a reply whose text is JSON in a .txt file."
        )
    calls = value.get("tool_calls") or []
    if not isinstance(calls, list) or not all(
        isinstance(call, dict)
        and ("name" in call or isinstance(call.get("function", call.get("custom")), dict))
        for call in calls
    ):
        raise click.BadParameter(f'{path}: write "tool_calls" as [{{"name": "…", "arguments": {{…}}}}].')
    return value


def _model(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    if name is not None and not (name.strip() and name.isprintable()):
        raise click.BadParameter("a model's name is empty, or holds a control character.")
    return name


def _fork_point(context: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    if text is None or text == "miss":
        return text
    if not (text.isdecimal() and len(text) < 10 and int(text) >= 1):
        raise click.BadParameter(f"{text!r} is neither the number of a call, from 1, nor `miss`.")
    return int(text)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--upstream", metavar="URL", help="The gateway.  [default: the config's, else the program's own]"
)
@click.option(
    "--intercept", is_flag=True, help="Also take the calls whose HTTPS address is fixed in the program."
)
@click.option(
    "--playback",
    metavar="[FIXTURE]",
    is_flag=False,
    flag_value=_THE_ARCHIVE,
    help="Answer from FIXTURE, or from the calls that the filters select.",
)
@click.option(
    "--ignore", metavar="PATH", multiple=True, help="A field not to match on, such as metadata.run."
)
@click.option("--mask", metavar="REGEX", multiple=True, help="Text not to match on, such as a time or an id.")
@click.option("--reuse", is_flag=True, help="When a request's recordings are used up, start on them again.")
@click.option("--pace", is_flag=True, help="Answer at the recorded pace, not at once.")
@click.option("--calibrate", is_flag=True, help="Print the --ignore and --mask that the program needs.")
@click.option("--save", is_flag=True, help="Keep what --calibrate finds beside FIXTURE, for every playback.")
@click.option(
    "--fork-at",
    metavar="N|miss",
    callback=_fork_point,
    help="Go live at call N, or at the first that was not recorded.",
)
@click.option(
    "--model", metavar="NAME[@UPSTREAM]", callback=_model, help="The model for a fork's live calls."
)
@click.option(
    "--system-prompt", metavar="FILE", callback=text_file, help="The system prompt for a fork's live calls."
)
@click.option(
    "--reply", metavar="FILE", callback=_reply, help="A fork's reply to call N: text, or a .json message."
)
@selection_options
@site_options
def command(
    site: Site, selection: "Selection", arguments: tuple[str, ...], playback: str | None, **flags: Any
) -> None:
    """Record, play back or fork one program.

    It runs unchanged, with the providers' variables pointing at a proxy of its own. The exit
    status is the program's, or 1 if a call matched no recording.

    \b
      tapeduck exec -- python agent.py
      tapeduck exec --playback run.jsonl -- python agent.py
      tapeduck exec --playback run.jsonl --fork-at 3 --model gpt-5-mini -- python agent.py
    """
    from tapeduck.store.selection import Selection

    if not arguments:
        taken = "" if playback in (None, _THE_ARCHIVE) else f" --playback took {playback!r} for its fixture."
        raise UsageError(f"Name the program to run, as in `tapeduck exec -- python app.py`.{taken}")
    if playback == "":
        raise UsageError("--playback is empty. Name a fixture, or select calls with filters.")
    is_playing = playback is not None or selection != Selection()
    fixture = None if playback == _THE_ARCHIVE else playback
    _check_together(flags, is_playing)
    if not (flags["calibrate"] and fixture):
        _refuse(("save",), "needs --calibrate, and a --playback FIXTURE to save the flags beside.")

    from tapeduck.exec.program import Program
    from tapeduck.exec.second_process import second_process
    from tapeduck.store.folder import Folder

    caller = click.get_current_context().find_object(Caller)
    stdout = sys.stderr.fileno() if flags["calibrate"] else None  # which leaves stdout to the flags
    program = Program(arguments, caller.umask if caller else -1, stdout)
    config = site.config({"upstream": flags["upstream"]})
    is_recorded = not is_playing or bool(flags["fork_at"])
    with second_process(Folder.at(config.archive), is_wanted=is_recorded) as second:
        from tapeduck.cli.commands.exec_job import Job
        from tapeduck.cli.commands.playback import load_recordings
        from tapeduck.exec.hosting import staged
        from tapeduck.proxy.hosts import ModelHosts

        calls = load_recordings(site, config, selection, fixture) if is_playing else []
        # A fixture may come from anyone, so it has no say in which hosts a live run opens.
        hosts = ModelHosts(config.exec.hosts, () if flags["fork_at"] else calls)
        with staged(program, hosts, intercept=flags["intercept"]) as stage:
            if is_playing:
                from tapeduck.cli.commands.exec_playback import PlaybackJob

                ended = PlaybackJob(site, config, stage, second, flags, fixture).run(calls)
            else:
                ended = Job(site, config, stage, second, flags).record()
    ended.pass_on()


def _check_together(flags: dict[str, Any], is_playing: bool) -> None:
    if not is_playing:
        _refuse(_PLAYBACK_FLAGS, "needs recordings: give --playback FIXTURE, or filters such as --tag.")
    if flags["fork_at"]:
        _refuse(("calibrate", "reuse", "pace"), "cannot be used with --fork-at.")
    else:
        _refuse(_FORK_FLAGS, "changes a fork, so it needs --fork-at N.")
        if is_playing:
            _refuse(("upstream",), "has no use here: playback is offline, unless --fork-at N is given.")


def _refuse(names: tuple[str, ...], reason: str) -> None:
    context = click.get_current_context()
    for name in names:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise UsageError(f"--{name.replace('_', '-')} {reason}")
