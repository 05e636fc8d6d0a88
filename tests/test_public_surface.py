"""What programs and stored files may rely on. Lines may be added to surface.txt, never changed.

`python -m tests.test_public_surface` adds what is new to that file.
"""

import inspect
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from unittest.mock import MagicMock

import typer
from lm_eval.api.registry import get_model
from prometheus_client.parser import text_string_to_metric_families

import octavo
import octavo.harness
from octavo.batch import checkpoint, results
from octavo.batch.config import BatchConfig
from octavo.calls.catalog import Catalog
from octavo.cli.main import app
from octavo.cluster.config.options import Autoscaling, ModelConfig, ServeConfig
from octavo.cluster.config.serve_file import IMPORT_PATH
from octavo.cluster.gateway.metrics import Metrics
from octavo.engine import vllm_options
from octavo.engine.config import EngineConfig
from octavo.protocols.app import create_app
from octavo.protocols.kserve import contract
from tests.support.released import RELEASED

PINNED = Path(__file__).with_name("surface.txt")

# These were pinned while only their neutral values were accepted.
ONCE_ONLY_ACCEPTED = {
    "--convert",
    "--enable-expert-parallel",
    "--kv-cache-dtype",
    "--quantization",
    "--runner",
    "--speculative-config",
}


def parameters(label, function):
    yield label
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        where = f"#{place}" if is_positional else parameter.kind.name.lower()
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{label}({parameter.name}) {where}{default}"


def members(name, cls):
    yield name
    is_record = is_dataclass(cls) or issubclass(cls, tuple | dict)
    if not is_dataclass(cls):
        yield from (f"{name}.{key}" for key in inspect.get_annotations(cls))
    for key, member in vars(cls).items():
        if key.startswith("_") and key != "__init__":
            continue
        if inspect.isfunction(member):
            yield from parameters(f"{name}.{key}", member)
        elif isinstance(member, property) and not is_record:
            yield f"{name}.{key}"


def python():
    for name in octavo.__all__:
        item = getattr(octavo, name)
        describe = members if inspect.isclass(item) else parameters
        yield from describe(name, item)
    for option in fields(EngineConfig):
        if option.default is not MISSING:
            yield f"engine {option.name} = {option.default!r}"


def harness():
    backend = get_model("octavo")
    yield f"lm-eval backend octavo is {backend.__module__}.{backend.__name__}"
    yield from members("harness.OctavoLM", octavo.harness.OctavoLM)


def metrics():
    """As Prometheus scrapes them, once there is a replica and a request has finished."""
    gateway = Metrics("gateway")
    model = gateway.of_model("m")
    model.finished.labels(*model.labels, "stop").inc()
    replica_set = MagicMock(heartbeats={"replica": MagicMock()})  # every figure reads as 1
    text = gateway.cluster_text({"m": replica_set}, ()).decode()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield f"metric {sample.name} {family.type} {','.join(sorted(sample.labels))}"


def commands():
    engine = {f"--{option.name.replace('_', '-')}" for option in fields(EngineConfig)}
    vllm = {f"--{name.replace('_', '-')}" for name in vllm_options.NAMES}
    yield from (f"engine accepts vLLM's {flag}" for flag in engine & ONCE_ONLY_ACCEPTED)
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag for parameter in command.params for flag in parameter.opts}
        if flags >= vllm:
            yield from (f"engine accepts vLLM's {flag}" for flag in vllm)
            flags -= vllm - {
                flag for each in command.params if not each.hidden for flag in each.opts
            }
        if flags >= engine - {"--model"}:
            yield f"octavo {name} takes the engine's options"
            flags -= engine - {"--model"}
        yield from (f"octavo {name} {flag}" for flag in flags)


def protocols():
    spec = create_app(
        Catalog([]), ServeConfig.parse({"model": "m", "enable_rl": True}), bytes
    ).openapi()
    yield from (f"{verb.upper()} {path}" for path, verbs in spec["paths"].items() for verb in verbs)
    for name, schema in spec["components"]["schemas"].items():
        if name.endswith("Body"):
            yield from (f"http {name} {field}" for field in schema["properties"])
    for path, verbs in spec["paths"].items():
        for operation in verbs.values():
            queries = (each for each in operation.get("parameters", ()) if each["in"] == "query")
            yield from (f"http {path}?{each['name']}" for each in queries)
    for name, spec in (contract.INPUTS | contract.OUTPUTS).items():
        yield f"grpc {name} {' '.join(spec.types)} {spec.shape}"


def stored():
    yield f"import_path {IMPORT_PATH}"
    yield f"checkpoint version {checkpoint.VERSION}"
    for section in (ServeConfig, ModelConfig, Autoscaling, BatchConfig):
        for key, field in section.model_fields.items():
            default = (
                "required"
                if field.is_required()
                else repr(field.get_default(call_default_factory=True))
            )
            yield f"yaml {section.__name__} {key} = {default}"
    for kind, columns in results.RESULT_TYPES.items():
        yield from (f"batch {kind} {name}: {column}" for name, column in columns.items())


def surface():
    return {*python(), *harness(), *commands(), *protocols(), *metrics(), *stored()}


def lines_of(path):
    return set(path.read_text().splitlines())


def regenerate(path):
    lines = lines_of(path) | surface()
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))


def test_nothing_public_has_changed_unnoticed():
    pinned = lines_of(PINNED)
    now = surface()
    assert not pinned - now, "this breaks users' programs or files"
    assert not now - pinned, "run `python -m tests.test_public_surface` to pin what is new"


def test_every_released_line_is_still_pinned():
    released = lines_of(RELEASED / "surface.txt") | lines_of(RELEASED / "harness-and-metrics.txt")
    assert not released - lines_of(PINNED)


def test_regenerating_adds_what_is_new_and_keeps_what_is_gone(tmp_path):
    path = tmp_path / "surface.txt"
    path.write_text("LLM\nLLM.a_method_that_was_removed\n")
    regenerate(path)
    assert lines_of(path) == surface() | {"LLM.a_method_that_was_removed"}


if __name__ == "__main__":
    regenerate(PINNED)
