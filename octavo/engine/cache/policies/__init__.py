"""One policy per kind of cache group: which blocks it needs, and where it can resume."""

from octavo.engine.cache.policies.encoder import EncoderPolicy
from octavo.engine.cache.policies.full import FullPolicy
from octavo.engine.cache.policies.interface import CachePolicy
from octavo.engine.cache.policies.window import WindowPolicy
from octavo.engine.cache_groups import CacheGroup


def policy_for(group: CacheGroup, block_size: int, token_budget: int) -> CachePolicy:
    match group.kind:
        case "full":
            return FullPolicy(block_size)
        case "window":
            return WindowPolicy(block_size, group.window, token_budget)
        case "encoder":
            return EncoderPolicy()
