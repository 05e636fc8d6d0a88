"""Hands a batch job to a running cluster through the Ray Jobs API."""

import asyncio
import logging
import os
import shlex
import sysconfig
from collections.abc import Callable
from typing import Any

from ray.job_submission import JobStatus, JobSubmissionClient

from octavo.batch.config import BatchConfig
from octavo.cluster.config.options import with_absolute_paths
from octavo.engine.errors import ConfigError, EngineError, redacted


class Submission:
    def __init__(self, address: str, config: BatchConfig, flags: list[str]) -> None:
        logging.getLogger("ray.dashboard").setLevel(logging.WARNING)  # hides its progress lines
        try:
            self._client = JobSubmissionClient(address)
            self.id = self._client.submit_job(entrypoint=_command(config, flags))
        except Exception as error:  # Ray raises a different kind for each thing that can be wrong
            problem = f"cannot submit a job to {address}: {error}"
            raise ConfigError(redacted(problem, address)) from None

    def log(self) -> str:
        return str(self._client.get_job_logs(self.id))

    def follow(self, show: Callable[[str], object]) -> int:
        """Pass on the job's log until it ends, and return its exit status."""

        async def relay() -> None:
            async for text in self._client.tail_job_logs(self.id):
                show(text)

        try:
            asyncio.run(relay())
            job: Any = self._client.get_job_info(self.id)
        except Exception as error:
            raise EngineError(
                f"lost sight of job {self.id}, which may still run: {error}"
            ) from None
        if job.status == JobStatus.SUCCEEDED:
            return 0
        if (job.driver_exit_code or 0) > 0:
            return int(job.driver_exit_code)
        reason, _, _ = str(job.message).partition("\n")
        raise EngineError(f"job {self.id} is {job.status}: {reason}")


def _command(config: BatchConfig, flags: list[str]) -> str:
    """The job starts in another working directory, so local paths are made absolute."""
    locations = {"input": config.input, "output": config.output}
    if os.path.isdir(os.path.expanduser(config.model)):
        locations["model"] = config.model
    absolute: dict[str, Any] = {
        name: os.path.abspath(os.path.expanduser(location))
        for name, location in locations.items()
        if "://" not in location
    }
    absolute["engine"] = with_absolute_paths(config.engine)
    options = config.model_copy(update=absolute).model_dump_json(exclude_defaults=True)
    command = shlex.join(["octavo", "batch", "--options", options, *flags])
    # Ray may have been started from this environment without activating it.
    scripts = shlex.quote(sysconfig.get_path("scripts"))
    return f'PATH="$PATH":{scripts} {command}'
