"""The calls that vLLM's basic examples make."""

import pytest

from octavo import LLM, ConfigError, EngineArgs, FlexibleArgumentParser, print_embeddings


def parsed(*flags, **defaults):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(**defaults)
    parser.add_argument("--top-k", type=int)
    return parser.parse_args(flags)


def test_flags_become_the_arguments_of_llm(tiny):
    flags = "--max_model_len 50 --no-enable-lora --swap-space 4 --top-k 1 --seed 3 --device cpu"
    arguments = vars(parsed(*flags.split(), model=tiny("llama")))
    top_k = arguments.pop("top_k")
    llm = LLM(**arguments)
    assert (llm.max_model_len, llm.config.enable_lora, llm.config.seed) == (50, False, 3)

    params = llm.get_default_sampling_params()
    params.top_k = top_k
    first, second = llm.chat([[{"role": "user", "content": "Hi"}]] * 2, params, use_tqdm=False)
    assert first.outputs == second.outputs


def test_a_script_that_embeds(tiny, capsys):
    flags = ["--pooler-config", '{"pooling_type": "MEAN"}', "--device", "cpu"]
    arguments = EngineArgs.from_cli_args(parsed(*flags, model=tiny("llama"), runner="pooling"))
    [result] = LLM(**vars(arguments)).embed("Hi", use_tqdm=False)
    print_embeddings(result.outputs.embedding)
    assert capsys.readouterr().out.endswith(", ...] (size=48)\n")


@pytest.mark.parametrize("flags", [[], ["--model", "m", "--pipeline-parallel-size", "2"]])
def test_bad_flags_are_refused_by_name(flags):
    with pytest.raises(ConfigError, match=r"model must be given|pipeline_parallel_size"):
        EngineArgs.from_cli_args(parsed(*flags))
