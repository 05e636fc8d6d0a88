import asyncio
import inspect

DEADLINE_S = 120  # only so that a broken test ends; nothing is being timed


async def eventually(read, accept, period_s=0.01):
    """Poll `read` until `accept` likes its result, and return that."""
    async with asyncio.timeout(DEADLINE_S):
        while True:
            value = read()
            value = await value if inspect.isawaitable(value) else value
            if accept(value):
                return value
            await asyncio.sleep(period_s)


def is_idle(stats):
    return (stats.num_running, stats.num_waiting, stats.num_used_blocks) == (0, 0, 0)
