import pytest

from octavo import LLM, ConfigError


@pytest.mark.parametrize("name", ["trust_remote_code", "enable_prefix_caching", "enforce_eager"])
def test_text_is_not_a_boolean(name):
    with pytest.raises(ConfigError, match=f"{name} must be true or false, got 'false'"):
        LLM("m", **{name: "false"})
