"""A coordinator and real reconcilers, over links that can be cut, with engines that only note."""

import asyncio
from dataclasses import replace

import pytest

from octavo.cluster.rl.coordinator import Coordinator
from octavo.cluster.rl.fetcher import Fetcher
from octavo.cluster.rl.reconciler import Reconciler
from octavo.cluster.rl.store import CheckpointStore
from octavo.engine.commands import TAGS, CheckWeights, Sleep, Status, UpdateWeights, Wake
from octavo.engine.errors import ConfigError, EngineLostError, UnavailableError
from tests.support.rollouts import files_in
from tests.support.waiting import eventually

LEASE_S = 1


class Replica:
    """Its own engine client, and its own link."""

    def __init__(self, cluster, name):
        self.status = Status()
        self.failure = None
        self.num_updates = 0
        self.refuses = ()
        self.is_cut_off = False
        self.may_update = asyncio.Event()
        self.may_update.set()
        self._cluster = cluster
        fetcher = Fetcher(self, "another node", cluster.folder / name)
        self.reconciler = Reconciler(self, self, name, LEASE_S, fetcher)

    @property
    def serves(self):
        try:
            self.reconciler.check_may_serve(None)
        except EngineLostError:
            return False
        return True

    async def control(self, command):
        if isinstance(command, self.refuses):
            raise ConfigError("refused here")
        match command:
            case UpdateWeights(_, version):
                await self.may_update.wait()
                self.status = replace(self.status, version=version)
                self.num_updates += 1
            case Sleep():
                self.status = replace(self.status, asleep=list(TAGS))
            case Wake():
                self.status = replace(self.status, asleep=[])

    def close(self, reason):
        self.failure = reason

    async def call(self, method, *arguments, timeout_s=None):
        if not self.is_cut_off:
            answer = await getattr(self._cluster.coordinator, method)(*arguments)
        if self.is_cut_off:
            raise UnavailableError("cut off")
        return answer


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.replicas = []
        self.start_coordinator()
        (folder / "model.safetensors").write_bytes(b"only an engine reads this")

    def start_coordinator(self):
        self.coordinator = None  # with its lock
        self.coordinator = Coordinator(CheckpointStore(self.folder / "store", "head"), LEASE_S)

    async def add(self):
        self.replicas.append(Replica(self, str(len(self.replicas))))
        await self.replicas[-1].reconciler.wait_until_current()
        return self.replicas[-1]

    async def update(self, label):
        await self.coordinator.update_from_disk(str(self.folder), label)

    def labels(self):
        return [replica.status.version.label for replica in self.replicas]


@pytest.fixture
async def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    await cluster.add()
    await cluster.add()
    yield cluster
    for replica in cluster.replicas:
        await replica.reconciler.stop()


async def test_one_refusal_cancels_an_update_everywhere(cluster):
    cluster.replicas[1].refuses = CheckWeights
    with pytest.raises(ConfigError, match="refused here"):
        await cluster.update("1")
    await cluster.add()
    assert cluster.labels() == ["default"] * 3
    assert list(cluster.folder.glob("*/**/*.safetensors")) == []


async def test_a_replica_that_fails_after_the_check_is_ended(cluster):
    kept, failing = cluster.replicas
    failing.refuses = UpdateWeights
    await cluster.update("1")
    assert "refused here" in failing.failure
    assert (kept.status.version.label, failing.serves) == ("1", False)


async def test_a_replica_that_missed_an_update_does_not_serve_until_it_has_it(cluster):
    _, absent = cluster.replicas
    absent.is_cut_off = True
    await cluster.update("1")
    assert (cluster.labels(), absent.serves) == (["1", "default"], False)

    absent.may_update.clear()
    absent.is_cut_off = False
    await eventually(lambda: files_in(cluster.folder / "1"), bool)
    assert not absent.serves
    absent.may_update.set()
    await eventually(lambda: absent.serves, bool)
    assert cluster.labels() == ["1", "1"]


async def test_a_long_drain_is_awaited_and_updates_take_turns(cluster):
    slow = cluster.replicas[0]
    slow.may_update.clear()
    updates = [asyncio.create_task(cluster.update("same")) for _ in range(2)]
    await eventually(cluster.labels, ["default", "same"].__eq__)
    updates[0].cancel()  # its client has left
    await asyncio.sleep(1.5 * LEASE_S)
    assert not updates[1].done()
    assert (await cluster.coordinator.status()).version.label == "default"
    with pytest.raises(EngineLostError):  # for a request that the other has begun
        slow.reconciler.check_may_serve(cluster.replicas[1].status.version.serial)
    assert slow.serves
    slow.may_update.set()
    await updates[1]
    await eventually(lambda: [each.num_updates for each in cluster.replicas], [2, 2].__eq__)


async def test_an_update_that_no_replica_has_checked_is_refused(cluster):
    for replica in cluster.replicas:
        await replica.reconciler.stop()
    with pytest.raises(UnavailableError, match="no replica"):
        await cluster.update("1")
    assert (await cluster.add()).status.version.label == "default"


async def test_all_sleep_again_if_one_cannot_wake(cluster):
    await cluster.coordinator.change(Sleep(1))
    cluster.replicas[1].refuses = Wake
    with pytest.raises(ConfigError, match="refused here"):
        await cluster.coordinator.change(Wake.of(None))
    await cluster.add()
    assert [replica.status.asleep for replica in cluster.replicas] == [list(TAGS)] * 3


async def test_an_update_that_ends_every_replica_is_taken_back(cluster):
    await cluster.update("1")
    for replica in cluster.replicas:
        replica.refuses = UpdateWeights
    with pytest.raises(UnavailableError, match="taken back"):
        await cluster.update("2")
    assert (await cluster.add()).status.version.label == "1"


async def test_a_replica_that_cannot_wake_after_the_others_is_ended(cluster):
    await cluster.coordinator.change(Sleep(1))
    _, absent = cluster.replicas
    absent.is_cut_off = True
    await cluster.coordinator.change(Wake.of(None))
    absent.refuses = Wake
    absent.is_cut_off = False
    await eventually(lambda: absent.failure, bool)
    assert not absent.serves
