"""The `etude` command. Each verb imports what it needs when it runs, so that help is instant."""

import io
import json
import logging
import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from etude.cli.process import keep_freed_memory, quieten_libraries
from etude.errors import RunError, UserError, did_you_mean, require_extra
from etude.loading.libraries import loading_libraries, own_this_process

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
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)]
ModelOrRun = Annotated[str, typer.Argument(metavar="MODEL_OR_RUN", show_default=False)]
Which = Annotated[str | None, typer.Option("--checkpoint", help="last (the default), best, or a step's number.")]

_CHAT_TOKENS, _SERVED_TOKENS = 256, 2048


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("etude", version("etude"))
        raise typer.Exit


@app.callback()
def _before_any_verb(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(settings: Settings = None) -> None:
    """Train a model. Give the same run.dir again to resume, and a higher run.steps to train further.

    Example: etude train model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train_files=train.jsonl reward=math
    """
    config = _config(settings)
    keep_freed_memory()
    from etude.api import launch

    launch.train(config)


@app.command()
def check(
    settings: Settings = None,
    rows: Annotated[bool, typer.Option("--rows", help="Print each kept training row as a line of JSON.")] = False,
    memory: Annotated[
        float | None, typer.Option(min=1, max=10_000, metavar="GB", help="Plan for a GPU with this much memory.")
    ] = None,
) -> None:
    """Check the data, the reward and the memory of a run, without loading weights.

    To see only whether a model fits a card: etude check model.path=Qwen/Qwen3-8B --memory 24
    """
    if memory is not None and math.isnan(memory):
        raise UserError("--memory is a number of GB, such as 24.")
    config = _config(settings, needs_tasks=rows or memory is None)
    from etude.cli.checking import print_check, print_memory

    if memory and not config.has_tasks:
        print_memory(config, memory)
    else:
        print_check(config, rows_only=rows, card_gb=memory)


@app.command("eval")
def evaluate(
    model: ModelOrRun,
    settings: Overrides = None,
    samples: Annotated[int, typer.Option(min=1, help="Replies to each task. One is greedy; more give pass@k.")] = 1,
    passing: Annotated[float, typer.Option(help="The lowest reward that counts as a pass.")] = 1.0,
    checkpoint: Which = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a model on held-out tasks. A run is also compared with the model that it started from.

    Example: etude eval runs/mine data.val_files=test.jsonl --samples 8
    """
    from etude.data.readers.locations import check_files_exist
    from etude.runs.display import notes_on_stderr
    from etude.runs.opening import open_model_or_run

    keep_freed_memory()
    with notes_on_stderr():
        config, chosen = open_model_or_run(model, checkpoint, settings or [])
        if _is_set("rollout.group_size", settings):
            if samples not in (1, config.rollout.group_size):
                raise UserError("--samples and rollout.group_size both say how many replies to draw. Keep one.")
            samples = config.rollout.group_size
        if config.data.val_files and _is_set("data.train_files", settings) and not _is_set("data.val_files", settings):
            logging.getLogger("etude").warning("eval reads data.val_files, so data.train_files has no effect here.")
        greedy = samples == 1 and not _is_set("rollout.temperature", settings)
        check_files_exist(config.data.model_copy(update={"train_files": ()}))
        with loading_libraries():
            from etude.api import evaluation
            from etude.cli.evaluating import print_scores

        scores = evaluation.evaluate(config, chosen, samples, passing, greedy=greedy)
    if as_json:
        print(json.dumps({"model": model} | scores))
    else:
        print_scores(scores)


@app.command()
def generate(
    model: ModelOrRun,
    out: Annotated[Path, typer.Argument(metavar="OUT.jsonl", show_default=False)],
    settings: Overrides = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Replies to each task. By default rollout.group_size.")
    ] = None,
    keep: Annotated[
        Literal["all", "passing", "best"], typer.Option(help="Which replies are written. best is one for each task.")
    ] = "all",
    passing: Annotated[float, typer.Option(help="The lowest reward that counts as a pass.")] = 1.0,
    tasks: Annotated[
        int | None, typer.Option(min=1, help="The most tasks. By default every row, or 1,000 from a generator.")
    ] = None,
    checkpoint: Which = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start the file again, and do not resume.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Write samples with their rewards, as rows that SFT and DPO read. The same command resumes.

    Example: etude generate runs/mine good.jsonl data.train_files=train.jsonl --samples 8 --keep passing
    """
    from etude.api.generation import write_samples
    from etude.cli.evaluating import print_scores
    from etude.runs.display import notes_on_stderr
    from etude.runs.opening import open_model_or_run

    keep_freed_memory()
    with notes_on_stderr():
        config, chosen = open_model_or_run(model, checkpoint, settings or [])
        if _is_set("rollout.group_size", settings) and samples not in (None, config.rollout.group_size):
            raise UserError("--samples and rollout.group_size both say how many replies to draw. Keep one.")
        if (
            _is_set("data.val_files", settings)
            and config.data.train_files
            and not _is_set("data.train_files", settings)
        ):
            logging.getLogger("etude").warning("generate samples data.train_files, and not data.val_files.")
        done = write_samples(config, chosen, out, samples, keep, passing, tasks, overwrite=overwrite)
    if as_json:
        print(json.dumps({"model": model, "rows": done.rows} | done.scores))
    else:
        print_scores(done.scores)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", show_default=False)],
    out: Annotated[Path, typer.Argument(metavar="OUT_DIR | OUT.gguf", show_default=False)],
    settings: Overrides = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a PEFT adapter, not a whole model.")] = False,
    checkpoint: Which = None,
    dtype: Annotated[
        Literal["bfloat16", "float32"] | None, typer.Option(help="By default the run's, and float32 for an adapter.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export, here or on the hub.")
    ] = False,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="A GGUF file's type, such as q8_0 or q4_k_m. By default f16.")
    ] = None,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload the export to the Hugging Face hub.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let everyone see the upload, which is private otherwise.")
    ] = False,
) -> None:
    """Write a run's model, with its tokenizer, as a folder for plain transformers or a GGUF file for llama.cpp."""
    from etude.runs.display import notes_on_stderr
    from etude.runs.opening import open_run

    with notes_on_stderr():
        config, chosen = open_run(run.expanduser(), checkpoint or "last", settings or [])
        with loading_libraries():
            from etude.api.export import export as write

        write(
            config,
            chosen,
            out.expanduser(),
            adapter=adapter,
            dtype=dtype,
            overwrite=overwrite,
            quantize=quantize,
            push_to_hub=push_to_hub,
            public=public,
        )


@app.command()
def chat(
    model: ModelOrRun,
    settings: Overrides = None,
    checkpoint: Which = None,
    start: Annotated[bool, typer.Option("--start", help="Talk to the model that the run started from.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Answer each line of input with a line of JSON.")] = False,
) -> None:
    """Talk to a model or a run. Replies are greedy unless you set rollout.temperature."""
    from etude.config.loading import replace
    from etude.runs.display import notes_on_stderr
    from etude.runs.opening import open_model_or_run

    with notes_on_stderr():
        if start and checkpoint:
            raise UserError("--start and --checkpoint both say which model to talk to. Keep one.")
        config, chosen = open_model_or_run(model, checkpoint, settings or [])
        if not _is_set("rollout.max_new_tokens", settings):
            config = replace(config, {"rollout.max_new_tokens": max(config.rollout.max_new_tokens, _CHAT_TOKENS)})
        with loading_libraries():
            from etude.api.chat import Chat
            from etude.cli.chatting import answer_lines, converse

        talk = answer_lines if as_json else converse
        talk(Chat(config, None if start else chosen, greedy=not _is_set("rollout.temperature", settings)))


@app.command()
def serve(
    model: ModelOrRun,
    settings: Overrides = None,
    checkpoint: Which = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs ETUDE_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any port that is free.")] = 8000,
) -> None:
    """Serve a model or a run through an OpenAI-compatible API."""
    from etude.config.loading import replace
    from etude.runs.display import notes_on_stderr
    from etude.runs.opening import open_model_or_run

    keep_freed_memory()
    with notes_on_stderr():
        config, chosen = open_model_or_run(model, checkpoint, settings or [])
        if not _is_set("rollout.max_new_tokens", settings):
            config = replace(config, {"rollout.max_new_tokens": max(config.rollout.max_new_tokens, _SERVED_TOKENS)})
        with loading_libraries():
            from etude.api.serve import serving

        with serving(config, chosen, model, host, port) as (url, answering), suppress(KeyboardInterrupt):
            print(f"Serving at {url}", flush=True)
            while True:
                answering.step()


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


@app.command()
def ui(
    runs: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where the runs are, and new ones go.")] = Path(
        "runs"
    ),
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 7860, or any that is free.")] = None,
) -> None:
    """Set up, launch and inspect runs in the browser."""
    require_extra("ui", "gradio", "The web page")
    from etude.ui import server

    server.serve(runs.expanduser().absolute(), host, port)


def main() -> None:
    own_this_process()
    quieten_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has an encoding that lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="etude")
    except (UserError, RunError) as error:
        from etude.runs.display import plain
        from etude.system.secrets import scrubbed

        print(f"Error: {plain(scrubbed(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _is_set(key: str, overrides: list[str] | None) -> bool:
    return any(text.startswith(f"{key}=") for text in overrides or [])


def _config(arguments: list[str] | None, *, needs_tasks: bool = True) -> "Config":
    from etude.config.loading import load_config

    if not arguments or ("=" in arguments[0] and not os.path.exists(arguments[0])):  # noqa: PTH110 - takes long names
        return load_config(None, arguments or [], needs_tasks=needs_tasks)
    return load_config(arguments[0], arguments[1:], needs_tasks=needs_tasks)
