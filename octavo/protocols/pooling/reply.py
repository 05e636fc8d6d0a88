"""A call that pools: the requests that it needs, and its reply."""

import math
from collections import Counter

from octavo.calls.call import Update
from octavo.calls.pooling import PoolingPlanner
from octavo.calls.pooling_jobs import pooled_deltas, requests_of
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import NUMBER_BYTES, check_call_size
from octavo.engine.adapters import Adapter
from octavo.engine.versions import newest_version
from octavo.protocols.http.formats import Json
from octavo.protocols.openai.replies import prompt_usage_json
from octavo.protocols.pooling.bodies import PoolingFields


class PoolingReply:
    def __init__(
        self,
        body: PoolingFields,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        created: int,
        adapter: Adapter | None = None,
    ) -> None:
        call_id = f"{body.id_prefix}-{body.request_id or key}"
        planner = PoolingPlanner(builder, call_id, body.cache_salt)
        self._envelope: Json = {"id": call_id, "created": created, "model": model}
        self._body = body
        self._spec = planner.spec
        self._jobs = body.jobs(planner, builder, adapter)

        self.requests = requests_of(self._jobs)
        num_tokens = sum(len(request.prompt_token_ids) for request in self.requests)
        check_call_size(self.requests[0], len(self.requests), num_tokens)
        num_values = sum(math.prod(job.shape) for job in self._jobs)
        self.prompt_output = Counter({"input": NUMBER_BYTES * num_values})

    def whole(self, update: Update) -> Json:
        deltas = pooled_deltas(self.requests, update)
        values = [job.values(deltas) for job in self._jobs]
        return self._envelope | {
            **self._body.results(values, self._spec),
            "weight_version": newest_version(deltas.values()),
            "usage": prompt_usage_json(update.usage),
        }
