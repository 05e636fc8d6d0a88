"""A model's description, in the two forms that the protocol has."""

from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2

from octavo.protocols.kserve.contract import (
    ALIASES,
    INPUTS,
    MAX_BATCH_SIZE,
    OUTPUTS,
    REQUIRED,
    Spec,
)

_ALL_INPUTS = INPUTS | {alias: INPUTS[name] for alias, name in ALIASES.items()}


def model_metadata(model_name: str) -> Any:
    return service_pb2.ModelMetadataResponse(
        name=model_name,
        versions=["1"],
        platform="octavo",
        inputs=[_tensor_metadata(name, spec) for name, spec in _ALL_INPUTS.items()],
        outputs=[_tensor_metadata(name, spec) for name, spec in OUTPUTS.items()],
    )


def model_config(model_name: str) -> Any:
    inputs = [
        _tensor_config(name, spec) | {"optional": name not in REQUIRED}
        for name, spec in _ALL_INPUTS.items()
    ]
    config = model_config_pb2.ModelConfig(
        name=model_name,
        backend="octavo",
        max_batch_size=MAX_BATCH_SIZE,
        input=inputs,
        output=[_tensor_config(name, spec) for name, spec in OUTPUTS.items()],
        model_transaction_policy={"decoupled": True},
    )
    return service_pb2.ModelConfigResponse(config=config)


def _tensor_metadata(name: str, spec: Spec) -> dict[str, Any]:
    """Metadata includes the batch axis, and a config leaves it out."""
    return {"name": name, "datatype": spec.types[0], "shape": [-1, *spec.shape]}


def _tensor_config(name: str, spec: Spec) -> dict[str, Any]:
    return {"name": name, "data_type": f"TYPE_{spec.types[0]}", "dims": spec.shape}
