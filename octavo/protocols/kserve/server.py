"""A gRPC server of our own. Serve's has no TLS, and listens on every interface."""

from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from octavo.cluster.config.options import ServeConfig
from octavo.engine.errors import ConfigError
from octavo.protocols.api_key import REFUSAL, is_authorized
from octavo.protocols.kserve.service import InferenceService
from octavo.protocols.tls import check_tls

_COMPRESSION = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_SMALL_CALLS = "ServerLive ServerReady ServerMetadata ModelReady ModelMetadata ModelConfig".split()
_OPEN_CALLS = ("/ServerLive", "/ServerReady")
_LARGEST_MESSAGE = 2**31 - 1  # logits and adapters are far beyond the default 4 MiB
_LARGEST_SMALL_MESSAGE = 2**16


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


async def start_server(service: InferenceService, config: ServeConfig) -> grpc.aio.Server:
    """Gateways on one machine share the port, and the kernel deals connections out to them."""
    options = [(f"grpc.max_{way}_message_length", _LARGEST_MESSAGE) for way in ("send", "receive")]
    guards = [_KeyCheck(config.key)] if config.key else []
    server = grpc.aio.server(
        interceptors=guards, options=options, compression=_COMPRESSION[config.grpc_compression]
    )
    server.add_generic_rpc_handlers([_handlers(service)])
    host = config.grpc_host
    address = f"{f'[{host}]' if ':' in host else host}:{config.grpc_port}"
    try:
        if (credentials := _credentials(config)) is None:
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
        handlers[name] = grpc.unary_unary_rpc_method_handler(
            _within_a_limit(getattr(service, name), getattr(service_pb2, f"{name}Request")),
            response_serializer=getattr(service_pb2, f"{name}Response").SerializeToString,
        )
    return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)


def _within_a_limit(method: Any, request_type: Any) -> Any:
    async def call(data: bytes, context: Any) -> Any:
        if len(data) > _LARGEST_SMALL_MESSAGE:
            problem = f"this call takes at most {_LARGEST_SMALL_MESSAGE:,} bytes"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        return await method(request_type.FromString(data), context)

    return call


def _credentials(config: ServeConfig) -> grpc.ServerCredentials | None:
    if config.grpc_certfile is None or config.grpc_keyfile is None:
        return None
    authority = config.grpc_client_ca
    check_tls("gRPC", config.grpc_certfile, config.grpc_keyfile, authority)
    pair = Path(config.grpc_keyfile).read_bytes(), Path(config.grpc_certfile).read_bytes()
    roots = Path(authority).read_bytes() if authority else None
    return grpc.ssl_server_credentials([pair], roots, require_client_auth=roots is not None)
