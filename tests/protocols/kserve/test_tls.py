import asyncio

import pytest
import tritonclient.grpc as triton
import trustme
from tritonclient.utils import InferenceServerException

from octavo.bench.server import free_port
from octavo.calls.catalog import Catalog
from octavo.cluster.config.options import ServeConfig
from octavo.protocols.kserve.server import start_server
from octavo.protocols.kserve.service import InferenceService
from octavo.protocols.kserve.stops import Stops


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls(tmp_path, mutual):
    authority, files = trustme.CA(), {name: str(tmp_path / name) for name in ("ca", "cert", "key")}
    leaf = authority.issue_cert("127.0.0.1")
    for name, blob in zip(
        files, [authority.cert_pem, *leaf.cert_chain_pems, leaf.private_key_pem], strict=True
    ):
        blob.write_to_path(files[name])
    tls = {"grpc_certfile": files["cert"], "grpc_keyfile": files["key"]}
    tls |= {"grpc_client_ca": files["ca"]} if mutual else {}
    config = ServeConfig.parse({"model": "m", "grpc_port": free_port(), **tls})
    server = await start_server(InferenceService(Catalog([]), Stops(print)), config)

    def connects(**options):
        with triton.InferenceServerClient(f"127.0.0.1:{config.grpc_port}", **options) as client:
            try:
                return client.is_server_live()
            except InferenceServerException:
                return False

    trusting = {"ssl": True, "root_certificates": files["ca"]}
    clients = (
        {},
        trusting,
        trusting | {"private_key": files["key"], "certificate_chain": files["cert"]},
    )
    assert [await asyncio.to_thread(connects, **each) for each in clients] == [
        False,
        not mutual,
        True,
    ]
    await server.stop(0)
