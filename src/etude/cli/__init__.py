"""The `etude` command. Each verb imports what it needs when it runs, so that help is instant."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from etude.cli.process import keep_freed_memory, quieten_libraries
from etude.errors import RunError, UserError, did_you_mean

if TYPE_CHECKING:
    from etude.config.tree import Config

app = typer.Typer(
    help="Teach a language model from rewards. Start with: etude train quickstart",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[CONFIG.yaml | RECIPE | RUN_DIR] [key=value ...]", show_default=False)
]


@app.command()
def train(settings: Settings = None) -> None:
    """Train a model. The same run.dir again resumes, and a higher run.steps extends.

    Example: etude train model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train_files=train.jsonl reward=math
    """
    config = _config(settings)
    keep_freed_memory()
    from etude import launch

    launch.train(config)


@app.command()
def check(
    settings: Settings = None,
    rows: Annotated[bool, typer.Option("--rows", help="Print each kept training row as a line of JSON.")] = False,
) -> None:
    """Check the data, the reward and the memory of a run, without loading weights."""
    config = _config(settings)
    from etude.cli.checking import print_check

    print_check(config, rows_only=rows)


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="A recipe to print, as a config to copy.")] = None) -> None:
    """List the built-in configs, or print one."""
    from etude.config import loading

    texts = {known: path.read_text(encoding="utf-8") for known, path in loading.recipes().items()}
    if name is None:
        for known, text in texts.items():
            print(f"{known}  {text.splitlines()[0].removeprefix('# ')}")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise UserError(f"There is no recipe {name}. {did_you_mean(name, texts)}")


def main() -> None:
    quieten_libraries()
    try:
        app(prog_name="etude")
    except (UserError, RunError) as error:
        from etude.runs.display import plain

        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _config(arguments: list[str] | None) -> "Config":
    from etude.config.loading import load_config

    if not arguments or ("=" in arguments[0] and not os.path.exists(arguments[0])):  # noqa: PTH110 - takes long names
        return load_config(None, arguments or [])
    return load_config(arguments[0], arguments[1:])
