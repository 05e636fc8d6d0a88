"""`octavo generate`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from octavo.cli.options import MODEL_HELP, with_engine_flags
from octavo.cli.progress import stage
from octavo.engine.errors import EngineError
from octavo.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from octavo.calls.outputs import CompletionOutput, RequestOutput


@with_engine_flags
def generate(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    prompt: Annotated[str, Argument(help="The text to continue; - reads standard input.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_tokens: Annotated[int, Option(help="Most new tokens.")] = 64,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Keep the best tokens up to this probability.")] = 1.0,
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = 0,
    min_p: Annotated[float, Option(help="Drop tokens below this share of the best.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="Above 1 discourages repeats.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    n: Annotated[int, Option("--n", "-n", help="Number of samples.")] = 1,
    stop: Annotated[list[str] | None, Option(help="Stop at this text. May be repeated.")] = None,
    logprobs: Annotated[
        int | None, Option(help="With --json: logprobs, and this many alternatives.")
    ] = None,
    prompt_logprobs: Annotated[int | None, Option(help="The same for the prompt.")] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print ids, text and logprobs as JSON.")
    ] = False,
    **engine: Any,
) -> None:
    """Generate for one prompt, without Ray."""
    wants_logprobs = logprobs is not None or prompt_logprobs is not None
    if wants_logprobs and not as_json:
        raise typer.BadParameter("--logprobs and --prompt-logprobs need --json")
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        n=n,
        stop=stop,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )
    if prompt == "-":
        prompt = typer.get_text_stream("stdin", encoding="utf-8-sig").read()
    with stage(f"Loading {model}"):
        from octavo.engine.loading.files import ModelFiles

        ModelFiles(model, engine["revision"]).folder()  # reports a wrong name before torch loads
        from octavo.api.llm import LLM

        llm = LLM(model, **engine)
    if chat:
        [output] = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    else:
        [output] = llm.generate(prompt, params, use_tqdm=False)
    if output.error is not None:
        raise EngineError(output.error)
    if as_json:
        print(json.dumps(_as_json(output)))
    else:
        print("\n---\n".join(sample.text for sample in output.outputs))


def _as_json(output: "RequestOutput | CompletionOutput") -> dict[str, Any]:
    fields = {name: value for name, value in vars(output).items() if not name.endswith("logits")}
    for name, value in fields.items():
        if name == "outputs":
            fields[name] = list(map(_as_json, value))
        elif name.endswith("logprobs") and value is not None:
            fields[name] = value.to_json()
    return fields
