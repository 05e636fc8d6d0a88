"""What programs and stored files may rely on. Lines may be added to surface.txt, never changed.

`python -m tests.test_public_surface` adds what is new to that file.
"""

import inspect
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import typer

import octavo
from octavo.batch import checkpoint, results
from octavo.batch.config import BatchConfig
from octavo.calls.catalog import Catalog
from octavo.cli.main import app
from octavo.cluster.config.options import Autoscaling, ModelConfig, ServeConfig
from octavo.cluster.config.serve_file import IMPORT_PATH
from octavo.engine.config import EngineConfig
from octavo.protocols.app import create_app
from octavo.protocols.kserve import contract

PINNED = Path(__file__).with_name("surface.txt")


def parameters(label, function):
    yield label
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        where = f"#{place}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.name.lower()
        yield f"{label}({p.name}) {where}" + ("" if p.default is p.empty else f" = {p.default!r}")


def python():
    for name in octavo.__all__:
        item = getattr(octavo, name)
        if not inspect.isclass(item):
            yield from parameters(name, item)
            continue
        yield name
        is_record = is_dataclass(item) or issubclass(item, tuple | dict)
        if not is_dataclass(item):
            yield from (f"{name}.{key}" for key in inspect.get_annotations(item))
        for key, member in vars(item).items():
            if inspect.isfunction(member) and (key == "__init__" or not key.startswith("_")):
                yield from parameters(f"{name}.{key}", member)
            elif isinstance(member, property) and not key.startswith("_") and not is_record:
                yield f"{name}.{key}"
    yield from (
        f"engine {f.name} = {f.default!r}" for f in fields(EngineConfig) if f.default is not MISSING
    )


def commands():
    engine = {f"--{option.name.replace('_', '-')}" for option in fields(EngineConfig)}
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag for parameter in command.params for flag in parameter.opts}
        if flags >= engine - {"--model"}:
            yield f"octavo {name} takes the engine's options"
            flags -= engine - {"--model"}
        yield from (f"octavo {name} {flag}" for flag in flags)


def protocols():
    spec = create_app(Catalog([]), ServeConfig.parse({"model": "m"}), bytes).openapi()
    yield from (f"{verb.upper()} {path}" for path, verbs in spec["paths"].items() for verb in verbs)
    for name, schema in spec["components"]["schemas"].items():
        if name.endswith("Body"):
            yield from (f"http {name} {field}" for field in schema["properties"])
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
    return sorted({*python(), *commands(), *protocols(), *stored()})


def test_nothing_public_has_changed_unnoticed():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "this breaks users' programs or files"
    assert not now - pinned, "run `python -m tests.test_public_surface` to pin what is new"


if __name__ == "__main__":
    PINNED.write_text("\n".join([*sorted({*PINNED.read_text().splitlines(), *surface()}), ""]))
