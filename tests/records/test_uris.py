import pytest

from octavo import ConfigError
from octavo.records.files import File


@pytest.mark.parametrize(
    "uri",
    [
        "s3://KEY:se/cret@bucket/in.jsonl",
        "no://KEY:secret@host/in.jsonl",
        "no://host/in?sig=secret",
    ],
)
def test_an_error_shows_no_secret_of_a_uri(uri):
    with pytest.raises(ConfigError, match="cannot open") as error:
        File.at(uri)
    assert "cret" not in str(error.value)
