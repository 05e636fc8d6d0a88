from octavo.cli.evaluate import _lacks_backend


def test_octavo_is_the_backend_unless_another_is_named(tmp_path):
    (bare := tmp_path / "bare.yaml").write_text("tasks: [a]")
    (named := tmp_path / "named.yaml").write_text("model: hf")
    for arguments in (["--model_args", "pretrained=m", "dtype=half"], ["run", f"--config={bare}"]):
        assert _lacks_backend(arguments)
    for arguments in (["ls", "tasks"], ["-M", "hf", "-a", "x=y"], ["--config", str(named)], ["-h"]):
        assert not _lacks_backend(arguments)
    assert not _lacks_backend(["--model", "octavo", "--model_args", "pretrained=m"])
