"""The command line. Each command imports what it needs, so that `status` is quick and the daemon small."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..config import values
from ..config.load import load_settings
from ..config.options import OPTIONS, Option
from ..errors import UsageError
from ..settings import Settings

app = typer.Typer(
    help="Runs an LLM engine, says which process failed and why, and leaves nothing behind.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# The first word that is no option of ours starts the engine's command, with or without `--`.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}

Command = Annotated[list[str] | None, typer.Argument(metavar="COMMAND", help="The engine's command.")]
Config = Annotated[str | None, typer.Option("--config", metavar="FILE", help="A TOML file of options.")]
StateDir = Annotated[str | None, typer.Option("--state-dir", metavar="DIR", help=OPTIONS["state-dir"].help)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def main() -> None:
    try:
        app(prog_name="supervise")
    except UsageError as error:
        from ..core.masking import Masker, secrets_in
        from ..terminal import plain, stderr_is_journal

        message = plain(Masker(secrets_in(sys.argv, os.environ)).text(str(error)))
        print(f"{'<3>' if stderr_is_journal() else ''}supervise: {message}", file=sys.stderr)
        sys.exit(2)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"supervise {version('supervise')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    # Engine text may hold anything, and a terminal's encoding must not cost us the report.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")


def _parameter(option: Option) -> inspect.Parameter:
    """Values stay text here, so that a flag, a variable and a key are all read by the same code."""
    kinds: dict[values.Reader, Any] = {values.switch: bool, values.environment: list[str] | None}
    kind = kinds.get(option.read, str | None)
    flag = typer.Option(
        f"--{option.name}", metavar=option.metavar or None, help=option.help + _default(option)
    )
    return inspect.Parameter(
        option.field,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[kind, flag],
    )


def _default(option: Option) -> str:
    default = getattr(Settings(state_dir=Path()), option.field, None)
    if not default or option.name == "state-dir":
        return ""
    if option.read is values.size:
        default = f"{default >> 20}MiB"
    elif isinstance(default, float):
        default = f"{default:g}s"
    elif isinstance(default, tuple):
        default = "{}:{}".format(*default)
    return f"  [default: {default}]"


def _with_every_option(function: Callable[..., None]) -> Callable[..., None]:
    """Shows typer one parameter per option, in place of the function's `**flags`."""
    *fixed, _ = inspect.signature(function).parameters.values()
    parameters = [*fixed, *(_parameter(option) for option in OPTIONS.values() if option.has_flag)]
    function.__dict__["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


@app.command(context_settings=_TAKES_A_COMMAND)
@_with_every_option
def run(command: Command = None, config: Config = None, **flags: object) -> None:
    """Launch an engine and supervise it.

    \b
      supervise run -- vllm serve MODEL -tp 4     an engine that starts its own processes
      supervise run --tp 4 -- python worker.py    ranks, as torchrun would start them
      supervise run --model NAME --tp 2           the built-in engine

    Each option is also a variable, such as SUPERVISE_MAX_RESTARTS, and a key of the --config file. A flag
    beats a variable, which beats the file. TIME is 90, 90s, 1.5m or 2h.
    """
    from ..config.checks import check_settings

    given = {field.replace("_", "-"): value for field, value in flags.items()}
    settings = load_settings({**given, "command": command}, os.environ, config)
    check_settings(settings, os.environ)
    if settings.model is None and (given["engine-port"] or given["no-compile"]):
        raise UsageError(
            "--engine-port and --no-compile are options of the built-in engine, and need --model"
        )

    from ..runtime.daemon import run as run_daemon

    sys.exit(run_daemon(settings))


@app.command()
def status(
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date.")] = False,
    state_dir: StateDir = None,
    config: Config = None,
) -> None:
    """Show the state, and each process's phase and progress."""
    from .status import show_status, watch_status

    sys.exit((watch_status if watch else show_status)(_state_dir(state_dir, config), as_json))


@app.command()
def explain(
    source: Annotated[
        str | None,
        typer.Argument(metavar="PATH", help="A log, a stored run or its id, or - for standard input."),
    ] = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    config: Config = None,
) -> None:
    """Give the verdict for a log, or for the latest run that ended."""
    from .explain import explain_source

    only = ("state-dir", "causes", "command", "env")
    sys.exit(
        explain_source(source, load_settings({"state-dir": state_dir}, os.environ, config, only), as_json)
    )


@app.command(context_settings=_TAKES_A_COMMAND)
def doctor(
    command: Command = None, as_json: AsJson = False, state_dir: StateDir = None, config: Config = None
) -> None:
    """Check the machine, and the command if given, without launching."""
    from . import doctor as checks

    flags = {"state-dir": state_dir, "command": command}
    settings = load_settings(flags, os.environ, config, only=(*flags, "env", "tp", "nnodes", "model"))
    # The checks must see the machine as the engine would.
    os.environ.update(settings.env)
    sys.exit(checks.doctor(settings, as_json))


@app.command("clear-gpu-fault")
def clear_gpu_fault(
    uuid: Annotated[str | None, typer.Argument(metavar="UUID", help="Left out: every GPU.")] = None,
    state_dir: StateDir = None,
    config: Config = None,
) -> None:
    """Forget a remembered GPU fault, once the GPU is reset."""
    from . import doctor as checks

    sys.exit(checks.clear_gpu_fault(_state_dir(state_dir, config), uuid))


def _add_control_command(name: str, help: str) -> None:
    @app.command(name, help=help)
    def control(state_dir: StateDir = None, config: Config = None) -> None:
        from .remote import send

        sys.exit(send(_state_dir(state_dir, config), name))


_add_control_command("stacks", "Print the stack of every engine process.")
_add_control_command("drain", "Fail the health check, so that traffic leaves; the engine runs on.")
_add_control_command("resume", "End a drain.")
_add_control_command("restart", "Drain, stop and launch the engine again.")
_add_control_command("stop", "Drain and stop the engine, and wait until the supervisor has ended.")


def _state_dir(flag: str | None, config: str | None) -> Path:
    return load_settings({"state-dir": flag}, os.environ, config, only=("state-dir",)).state_dir
