"""As a program, converts a `.bin` file to safetensors for a process that must not load torch.

Its argument is a JSON list of the two paths. A refusal is printed, and its exit status is 1.
"""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file

from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import open_pickle


def _convert(source: str, target: str) -> None:
    try:
        tensors = open_pickle(Path(source))
    except ConfigError as error:
        print(error)
        sys.exit(1)
    # safetensors refuses tensors that share memory, as tied ones do.
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, target)


if __name__ == "__main__":
    _convert(*json.loads(sys.argv[1]))
