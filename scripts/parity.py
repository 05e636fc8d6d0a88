#!/usr/bin/env python
"""Print transformers' and Octavo's greedy completions side by side. Exits with 1 on a mismatch."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--max-tokens", type=_positive, default=32)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", "--prompts", nargs="+", action="extend", help="your own")
    source.add_argument("--num-prompts", "-n", type=_positive, default=8, help="built-in ones")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()

    import torch
    from rich.console import Console
    from rich.table import Column, Table

    from octavo import ConfigError, EngineError, InvalidRequestError
    from octavo.bench.parity import compare, tolerance_for

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    prompts = arguments.prompt or arguments.num_prompts
    try:
        rows = compare(arguments.model, arguments.dtype, device, prompts, arguments.max_tokens)
    except (ConfigError, EngineError, InvalidRequestError) as error:
        sys.exit(f"error: {error}")

    tolerance = tolerance_for(rows)
    headers = ("Prompt", "transformers", "Octavo", "Logprobs differ by", "Outcome")
    table = Table(*(Column(header, overflow="fold") for header in headers), show_lines=True)
    for row in rows:
        difference = f"{row.difference:.1e}"
        table.add_row(row.prompt, row.theirs, row.ours, difference, row.outcome(tolerance))
    Console(markup=False, emoji=False, highlight=False).print(table)
    mismatches = [row.outcome(tolerance) for row in rows].count("MISMATCH")
    print(f"Largest logprob difference: {max(row.difference for row in rows):.1e}")
    print(
        f"Against float32: Octavo {max(row.our_error for row in rows):.1e},"
        f" transformers {max(row.their_error for row in rows):.1e}, tolerance {tolerance:.1e}"
    )
    print(f"{mismatches} of {len(rows)} prompts mismatch in {arguments.dtype}.")
    return 1 if mismatches else 0


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
