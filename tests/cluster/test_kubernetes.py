"""configs/kuberay.yaml and the Dockerfile agree with each other, and with Octavo."""

import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from octavo.cli.main import app
from octavo.cluster.config.options import ServeConfig

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
RAY_SERVICE, SERVICE, CLAIM = yaml.safe_load_all((ROOT / "configs/kuberay.yaml").read_text())
SERVE = yaml.safe_load(RAY_SERVICE["spec"]["serveConfigV2"])
CLUSTER = RAY_SERVICE["spec"]["rayClusterConfig"]
HEAD = CLUSTER["headGroupSpec"]["template"]
WORKER = CLUSTER["workerGroupSpecs"][0]["template"]


def container(pod):
    return pod["spec"]["containers"][0]


def variables(pod):
    return {variable["name"]: variable for variable in container(pod)["env"]}


def test_the_service_reaches_only_pods_that_listen():
    by_kuberay = {"ray.io/node-type": "head", "ray.io/serve": "true"}
    assert SERVICE["spec"]["selector"] == HEAD["metadata"]["labels"] | by_kuberay
    ports = {port["name"]: port["containerPort"] for port in container(HEAD)["ports"]}
    [target] = SERVICE["spec"]["ports"]
    assert SERVE["http_options"] == {"host": "0.0.0.0", "port": ports[target["targetPort"]]}


def test_probes_need_no_program_and_no_token():
    from ray.dashboard.http_server_agent import PUBLIC_EXACT_PATHS

    assert container(WORKER)["readinessProbe"]["httpGet"]["path"] in PUBLIC_EXACT_PATHS


def test_the_key_and_the_hub_token_come_from_a_secret():
    for pod, name in [(HEAD, "OCTAVO_API_KEY"), (HEAD, "HF_TOKEN"), (WORKER, "HF_TOKEN")]:
        assert "secretKeyRef" in variables(pod)[name]["valueFrom"]


@pytest.mark.parametrize("pod", [HEAD, WORKER], ids=["head", "worker"])
def test_the_images_user_can_fill_the_model_cache(pod):
    [home] = re.findall(r"^ENV HOME=(\S+)", DOCKERFILE, re.MULTILINE)
    [group] = re.findall(r"^USER \d+:(\d+)", DOCKERFILE, re.MULTILINE)
    [mount], [volume] = container(pod)["volumeMounts"], pod["spec"]["volumes"]
    assert mount == {"name": volume["name"], "mountPath": f"{home}/.cache/huggingface"}
    assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
    assert pod["spec"]["securityContext"]["fsGroup"] == int(group)


def test_pods_outlast_the_drain():
    drain_s = ServeConfig.parse(SERVE["applications"][0]["args"]).drain_timeout_s
    rays_drain_s = float(variables(WORKER)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
    assert drain_s < HEAD["spec"]["terminationGracePeriodSeconds"]
    assert drain_s < rays_drain_s < WORKER["spec"]["terminationGracePeriodSeconds"]
    program, *arguments = container(HEAD)["lifecycle"]["preStop"]["exec"]["command"]
    assert (program, CliRunner().invoke(app, [*arguments, "--help"]).exit_code) == ("octavo", 0)


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD names no file")
def test_the_manifest_suits_kuberays_schema():
    """The file is KubeRay's ray-operator/config/crd/bases/ray.io_rayservices.yaml."""

    def closed(schema):  # Kubernetes would drop an unknown key
        if not isinstance(schema, dict):
            return schema
        schema = {key: closed(value) for key, value in schema.items()}
        return schema | {"additionalProperties": False} if "properties" in schema else schema

    definition = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())
    [version] = [each for each in definition["spec"]["versions"] if each["name"] == "v1"]
    jsonschema.validate(RAY_SERVICE, closed(version["schema"]["openAPIV3Schema"]))
