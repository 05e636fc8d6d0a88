"""The replicas that follow a coordinator. Each holds a lease, and serves only while it does."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from octavo.cluster.rl.wanted import Report

_RECHECK_S = 0.25  # a lease ends without a message


class _Member(NamedTuple):
    report: Report
    lease_end: float


class Members:
    def __init__(self, lease_s: float, has_predecessor: bool) -> None:
        self._lease_s = lease_s
        self._members: dict[str, _Member] = {}
        self._changed = asyncio.Event()
        # Until then, a replica that has not been heard from may hold the predecessor's lease.
        self._all_known_at = time.monotonic() + lease_s if has_predecessor else 0.0

    def note(self, replica: str, report: Report) -> None:
        """Renews its lease."""
        known = self._members.get(replica)
        if known is not None and known.report.revision > report.revision:  # it was overtaken
            report = known.report
        self._members[replica] = _Member(report, time.monotonic() + self._lease_s)
        self._changed.set()

    def remove(self, replica: str) -> None:
        self._members.pop(replica, None)
        self._changed.set()

    async def reports_on(self, revision: int) -> list[Report]:
        """Returns once no replica that may still serve is behind it."""
        while True:
            now = time.monotonic()
            members = self._members.items()
            self._members = {name: member for name, member in members if member.lease_end > now}
            reports = [member.report for member in self._members.values()]
            if now >= self._all_known_at and all(each.revision >= revision for each in reports):
                return reports
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _RECHECK_S)
