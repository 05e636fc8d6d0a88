"""A model's description, in the two forms that the protocol has."""

from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2

from octavo.protocols.kserve.contract import ALIASES, INPUTS, MAX_BATCH_SIZE, OUTPUTS, REQUIRED

_ALL_INPUTS = INPUTS | {alias: INPUTS[name] for alias, name in ALIASES.items()}


def model_metadata(name: str) -> Any:
    inputs, outputs = (
        [{"name": n, "datatype": s.types[0], "shape": [-1, *s.shape]} for n, s in specs.items()]
        for specs in (_ALL_INPUTS, OUTPUTS)
    )
    return service_pb2.ModelMetadataResponse(
        name=name, versions=["1"], platform="octavo", inputs=inputs, outputs=outputs
    )


def model_config(name: str) -> Any:
    inputs, outputs = (
        [{"name": n, "data_type": f"TYPE_{s.types[0]}", "dims": s.shape} for n, s in specs.items()]
        for specs in (_ALL_INPUTS, OUTPUTS)
    )
    config = model_config_pb2.ModelConfig(
        name=name,
        backend="octavo",
        max_batch_size=MAX_BATCH_SIZE,
        input=[each | {"optional": each["name"] not in REQUIRED} for each in inputs],
        output=outputs,
        model_transaction_policy={"decoupled": True},
    )
    return service_pb2.ModelConfigResponse(config=config)
