"""`octavo batch`."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from octavo.cli.batch_progress import showing_progress, summary, summary_json
from octavo.cli.options import MODEL_HELP, flags_among, given_flags, with_engine_flags
from octavo.cli.progress import console, stage
from octavo.cli.signals import stop_on_signals
from octavo.engine.errors import ConfigError, EngineError, redacted
from octavo.replicas.serve import ray_internals

if TYPE_CHECKING:
    from octavo.batch.config import BatchConfig
    from octavo.batch.job import Job

# Exit statuses.
ROW_ERRORS = 3
INTERRUPTED = 130


def _sampling(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Sampling, unless a row says otherwise")


def _pooling(help: str) -> Any:
    return Option(help=help, rich_help_panel="Pooling, unless a row says otherwise")


@with_engine_flags
def batch(
    context: typer.Context,
    input: Annotated[
        str | None, Argument(help="A file, folder or glob of JSONL, CSV, Parquet or plain lines.")
    ] = None,
    output: Annotated[
        str | None, Argument(help="A .jsonl or .parquet file, or a folder for shards.")
    ] = None,
    model: Annotated[str | None, Option(help=MODEL_HELP)] = None,
    config: Annotated[Path | None, Option(help="A YAML file. Flags override it.")] = None,
    task: Annotated[str, Option(help="generate, score, embed, classify or rerank.")] = "generate",
    column: Annotated[
        str | None, Option(help="Holds the prompt. Default: prompt, messages or prompt_token_ids.")
    ] = None,
    data_columns: Annotated[
        list[str] | None,
        Option(help="Columns that are named like settings, but are only data, such as n,seed."),
    ] = None,
    chat: Annotated[bool, Option(help="Send each prompt as a user's message.")] = False,
    encoding: Annotated[str | None, Option(help="If the input is not UTF-8 or UTF-16.")] = None,
    format: Annotated[str | None, Option(help="Of a folder's shards: jsonl or parquet.")] = None,
    served_model_name: Annotated[
        str | None, Option(help="The name that OpenAI-format rows use. Default: --model.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard an earlier run.")] = False,
    replicas: Annotated[
        int | None, Option(min=1, help="Engines. Default: one per GPU or group, or per CPU node.")
    ] = None,
    nodes_per_replica: Annotated[
        int | None, Option(min=1, help="That an engine's ranks span. Default: the fewest that fit.")
    ] = None,
    address: Annotated[
        str | None, Option(help="Submit to this Ray cluster, such as http://head:8265.")
    ] = None,
    wait: Annotated[bool, Option(help="With --address: follow the job until it ends.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    options: Annotated[str | None, Option(hidden=True)] = None,  # how a submitted job gets them
    max_tokens: Annotated[int, _sampling("Most new tokens; 0 only scores.")] = 16,
    min_tokens: Annotated[int, _sampling("Fewest new tokens.")] = 0,
    temperature: Annotated[float, _sampling("0 is greedy.")] = 1.0,
    top_p: Annotated[float, _sampling("Keep the best tokens up to this probability.")] = 1.0,
    top_k: Annotated[int, _sampling("Keep this many tokens; 0 keeps all.")] = 0,
    min_p: Annotated[float, _sampling("Drop tokens below this share of the best.")] = 0.0,
    repetition_penalty: Annotated[float, _sampling("Above 1 discourages repeats.")] = 1.0,
    n: Annotated[int, _sampling("Samples per row.", "--n", "-n")] = 1,
    stop: Annotated[list[str] | None, _sampling("Stop at this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the end of a sequence.")] = False,
    logprobs: Annotated[int | None, _sampling("Logprobs, and this many alternatives.")] = None,
    prompt_logprobs: Annotated[int | None, _sampling("The same for the prompt.")] = None,
    detokenize: Annotated[bool, _sampling("Return text as well as token ids.")] = True,
    use_activation: Annotated[bool | None, _pooling("Off for rewards and raw scores.")] = None,
    dimensions: Annotated[int | None, _pooling("Of a Matryoshka model's embeddings.")] = None,
    truncate_prompt_tokens: Annotated[
        int | None, _pooling("Cut longer inputs; -1 to the model's limit.")
    ] = None,
    **engine: Any,
) -> None:
    """Generate for, score or embed every row of a file. Run it again to resume.

    Exits with 0 if every row has a result, 3 if some have an error, and 1 if the job failed.
    """
    if not wait and address is None:
        raise typer.BadParameter("--no-wait needs --address")
    plan = _plan(config, options, given_flags(context))
    if address is None:
        raise typer.Exit(_run(plan, as_json))
    raise typer.Exit(_submit(plan, address, wait, as_json))


def _plan(path: Path | None, options: str | None, flags: dict[str, Any]) -> "BatchConfig":
    """The file, or a submitted job's options, with the flags that were given laid over."""
    from octavo.batch.config import POOLING_TASKS, YAML_SECTIONS, BatchConfig
    from octavo.batch.settings import POOLING_SETTINGS, SETTINGS
    from octavo.cluster.config.options import ENGINE_KEYS
    from octavo.cluster.config.yaml_file import read_yaml

    content = read_yaml(path, *YAML_SECTIONS) if path else json.loads(options or "{}")
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a mapping of keys to values")
    sections = [("engine", ENGINE_KEYS), ("sampling", SETTINGS), ("pooling", POOLING_SETTINGS)]
    if flags.get("task", content.get("task")) in POOLING_TASKS:  # one setting is in both
        sections.reverse()
    for section, keys in sections:
        given = flags_among(flags, keys)
        stored = content.get(section) or {}
        if isinstance(stored, dict):  # anything else is refused below
            content[section] = stored | given
        flags = {name: value for name, value in flags.items() if name not in given}
    content |= flags_among(flags, BatchConfig.model_fields)
    for key, flag in {"input": "INPUT", "output": "OUTPUT", "model": "--model"}.items():
        if path is None and key not in content:
            raise typer.BadParameter(f"{flag} is missing")
    return BatchConfig.parse(content)


def _run(plan: "BatchConfig", as_json: bool) -> int:
    from octavo.batch.job import open_job

    stop_on_signals()
    try:
        with open_job(plan) as job:
            if job.is_finished:
                console.print("This job has already finished.")
            else:
                _complete(job, plan)
    except KeyboardInterrupt:
        console.print("Stopped. The same command resumes.")
        return INTERRUPTED
    describe = summary_json if as_json else summary
    print(describe(job.tally, str(job.destination.place)), flush=True)
    return ROW_ERRORS if job.tally.errors else 0


def _complete(job: "Job", plan: "BatchConfig") -> None:
    with stage("Reading the input"):
        notices = job.read()
    for notice in notices:
        console.print(notice)
    try:
        if job.tally.done < job.tally.rows:
            with _ray(plan), showing_progress(job.tally) as show:
                stop_on_signals()
                for _ in job.run():
                    show()
        with stage(f"Writing {job.destination.place}"):
            job.write()
    except (ConfigError, EngineError):
        if job.tally.resumed or job.tally.seconds:
            console.print(f"{job.tally.done:,} rows are saved. The same command resumes.")
        raise


@contextmanager
def _ray(plan: "BatchConfig") -> Iterator[None]:
    """The cluster of the Ray job that this is, or else a private one."""
    if ray_internals.is_inside_job():
        import ray

        ray.init(log_to_driver=False, logging_level=logging.ERROR)
        yield
        return
    from octavo.cluster.local.embedded_ray import embedded_ray
    from octavo.cluster.local.machine import check_one_node, count_cores

    check_one_node(plan.nodes_per_replica)
    ranks = plan.engine_config().tensor_parallel_size
    needed = (plan.replicas or 1) * (plan.cpus_per_replica or ranks)
    with embedded_ray(num_cpus=max(count_cores(), needed)):
        import ray

        from octavo.batch.engines import Engines

        if plan.engine_config().device == "auto":  # this Ray will not grow
            plan.engine["device"] = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        Engines.on_cluster(plan).check_present()
        yield


def _submit(plan: "BatchConfig", address: str, wait: bool, as_json: bool) -> int:
    from octavo.batch.submission import Submission

    job = Submission(address, plan, ["--json"] if as_json else [])
    console.print(f"Submitted job {job.id}. It goes on if you leave.")
    for verb in ("logs --follow", "stop"):
        console.print(f"  ray job {verb} --address {redacted(address, address)} {job.id}")
    if not wait:
        print(job.id)
        return 0
    try:
        status = job.follow(lambda text: print(text, end="", flush=True, file=sys.stderr))
    except KeyboardInterrupt:
        console.print(f"Job {job.id} is still running.")
        return INTERRUPTED
    if as_json:
        summaries = re.findall(r'^{"output": .*', job.log(), re.MULTILINE)
        print(summaries[-1] if summaries else "")
    return status
