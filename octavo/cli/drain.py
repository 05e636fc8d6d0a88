"""`octavo drain`."""

from typing import Annotated

from typer import Option

from octavo.cli.launch import connect
from octavo.cli.progress import stage
from octavo.engine.errors import ConfigError
from octavo.replicas.serve import ray_internals


def drain(
    address: Annotated[str, Option(help="The running Ray cluster.")] = "auto",
    name: Annotated[str, Option(help="The Serve application.")] = "octavo",
) -> None:
    """Refuse new calls and finish the running ones. Run it on the head, before stopping Ray."""
    from ray import serve

    from octavo.cluster.local.shutdown import drain_gateways, wait_until_sent

    connect(address)
    if name not in serve.status().applications:
        raise ConfigError(f"the cluster runs no application called {name!r}")
    with stage("Draining"):
        time_left_s = drain_gateways(name)
        _, port = ray_internals.http_address()
        wait_until_sent(port, time_left_s)
