import shutil
from itertools import count
from unittest.mock import MagicMock

from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers import AutoTokenizer

from octavo import LLM
from octavo.engine.loading import files


def test_a_branch_that_moves_never_mixes_two_commits(tiny, tmp_path, monkeypatch):
    """Each look at the branch finds a new commit, and only config.json may be taken from it."""
    commits = count()
    tokenizer_revisions = []

    def download(model, name, revision):
        assert revision is not None or name == "config.json"
        snapshot = tmp_path / (revision or f"commit{next(commits)}")
        shutil.copytree(tiny("llama"), snapshot, dirs_exist_ok=True)
        if not (snapshot / name).exists():
            raise RemoteEntryNotFoundError(name, response=MagicMock())
        return snapshot / name

    def from_pretrained(model, revision, **options):
        tokenizer_revisions.append(revision)
        return load_tokenizer(tiny("llama"))

    load_tokenizer = AutoTokenizer.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", from_pretrained)
    monkeypatch.setattr(files, "hf_hub_download", download)
    LLM("some/model", device="cpu").close()
    [revision] = tokenizer_revisions
    assert (tmp_path / revision / "config.json").exists()
