"""A gRPC server of our own. Serve's has no TLS, and listens on every interface."""

from pathlib import Path
from typing import Any, Protocol

import grpc
from tritonclient.grpc import service_pb2

from octavo.engine.errors import ConfigError
from octavo.protocols.api_key import REFUSAL, is_authorized
from octavo.protocols.kserve.service import InferenceService
from octavo.protocols.tls import check_tls

_COMPRESSION = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_SMALL_CALLS = "ServerLive ServerReady ServerMetadata ModelReady ModelMetadata ModelConfig".split()
_OPEN_CALLS = ("/ServerLive", "/ServerReady")  # these need no key
_LARGEST_MESSAGE = 2**31 - 1  # logits and adapters are far beyond the default 4 MiB
_LARGEST_SMALL_MESSAGE = 2**16


class GrpcSettings(Protocol):
    """The part of a cluster's configuration that the server reads."""

    grpc_host: str
    grpc_port: int | None
    grpc_certfile: str | None
    grpc_keyfile: str | None
    grpc_client_ca: str | None

    @property
    def grpc_compression(self) -> str | None: ...

    @property
    def key(self) -> str | None: ...


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, key: str) -> None:
        self._key = key

    async def intercept_service(self, continuation: Any, call: Any) -> Any:
        header = dict(call.invocation_metadata).get("authorization", "")
        if call.method.endswith(_OPEN_CALLS) or is_authorized(self._key, header.encode()):
            return await continuation(call)

        async def refuse(_: Any, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)

        return grpc.stream_stream_rpc_method_handler(refuse)  # this kind reads no request


async def start_server(service: InferenceService, config: GrpcSettings) -> grpc.aio.Server:
    """Gateways on one machine share the port, and the kernel spreads connections among them."""
    server = grpc.aio.server(
        interceptors=[_KeyCheck(config.key)] if config.key else [],
        options=[
            ("grpc.max_send_message_length", _LARGEST_MESSAGE),
            ("grpc.max_receive_message_length", _LARGEST_MESSAGE),
        ],
        compression=_COMPRESSION[config.grpc_compression],
    )
    server.add_generic_rpc_handlers([_handlers(service)])
    is_ipv6 = ":" in config.grpc_host
    host = f"[{config.grpc_host}]" if is_ipv6 else config.grpc_host
    address = f"{host}:{config.grpc_port}"
    credentials = _credentials(config)
    try:
        if credentials is None:
            server.add_insecure_port(address)
        else:
            server.add_secure_port(address, credentials)
    except RuntimeError:
        raise ConfigError(f"gRPC cannot listen on {address}") from None
    await server.start()
    return server


def _handlers(service: InferenceService) -> grpc.GenericRpcHandler:
    handlers = {
        "ModelInfer": grpc.unary_unary_rpc_method_handler(service.ModelInfer),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(service.ModelStreamInfer),
    }
    for name in _SMALL_CALLS:
        request_type = getattr(service_pb2, f"{name}Request")
        response_type = getattr(service_pb2, f"{name}Response")
        handlers[name] = grpc.unary_unary_rpc_method_handler(
            _size_limited(getattr(service, name), request_type),
            response_serializer=response_type.SerializeToString,
        )
    return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)


def _size_limited(method: Any, request_type: Any) -> Any:
    """gRPC's own limit is for the whole server, and parsing a huge message would stall it."""

    async def call(data: bytes, context: Any) -> Any:
        if len(data) > _LARGEST_SMALL_MESSAGE:
            problem = f"this call takes at most {_LARGEST_SMALL_MESSAGE:,} bytes"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        return await method(request_type.FromString(data), context)

    return call


def _credentials(config: GrpcSettings) -> grpc.ServerCredentials | None:
    if config.grpc_certfile is None or config.grpc_keyfile is None:
        return None
    check_tls("gRPC", config.grpc_certfile, config.grpc_keyfile, config.grpc_client_ca)
    private_key = Path(config.grpc_keyfile).read_bytes()
    certificate = Path(config.grpc_certfile).read_bytes()
    client_ca = Path(config.grpc_client_ca).read_bytes() if config.grpc_client_ca else None
    return grpc.ssl_server_credentials(
        [(private_key, certificate)], client_ca, require_client_auth=client_ca is not None
    )
