"""`octavo perplexity`."""

import json
import math
import re
from bisect import bisect
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from octavo.cli.options import MODEL_HELP, TEXT_COLUMNS, with_engine_flags
from octavo.cli.progress import stage
from octavo.engine.errors import ConfigError, EngineError, InvalidRequestError

if TYPE_CHECKING:
    from octavo.calls.likelihood import Perplexity
    from octavo.cli.documents import Document
    from octavo.text.tokenizer import Tokenizer

_BITS = (2, 5, 10, 15)  # of surprise, at which the colour changes
_COLOURS = ("green", "default", "yellow", "dark_orange", "bold red")
_PREVIEW_LENGTH = 60
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed


@with_engine_flags
def perplexity(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    file: Annotated[str, Argument(help=".jsonl, .json, .csv, .tsv, .parquet, or plain text.")],
    column: Annotated[
        str | None, Option(help=f"Holds the text. Default: {', '.join(TEXT_COLUMNS)}.")
    ] = None,
    source_column: Annotated[
        str | None, Option(help="For T5, holds the encoder's input. Default: source.")
    ] = None,
    lines: Annotated[
        bool, Option("--lines", help="In plain text, each line is a document, not the whole file.")
    ] = False,
    encoding: Annotated[str | None, Option(help="If the file is not UTF-8 or UTF-16.")] = None,
    window: Annotated[int | None, Option(help="Tokens per window. Default: the context.")] = None,
    stride: Annotated[int | None, Option(help="Between windows. Default: half a window.")] = None,
    add_bos: Annotated[
        bool | None, Option(help="Start each text with BOS. Default: as the tokenizer does.")
    ] = None,
    show: Annotated[bool, Option("--show", help="Colour each token by its surprise.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    **engine: Any,
) -> None:
    """Score the documents in a file, without Ray."""
    from octavo.cli.documents import read_documents

    if show and as_json:
        raise typer.BadParameter("--show and --json exclude each other")
    documents = read_documents(file, column, source_column, lines, encoding)
    with stage(f"Loading {model}"):
        from octavo.api.llm import LLM
        from octavo.calls.likelihood import Perplexity
        from octavo.text.tokenizer import Tokenizer

        llm = LLM(model, **engine)
    if llm.is_encoder_decoder and not source_column:
        documents = read_documents(file, column, "source", lines, encoding)
    sources = [document.source for document in documents if document.source is not None]
    try:
        results = llm.perplexity(
            [document.text for document in documents],
            sources=sources or None,
            window=window,
            stride=stride,
            add_bos=add_bos,
        )
    except InvalidRequestError as error:
        if error.index is None:
            raise
        line = documents[error.index].line
        raise ConfigError(f"{file}, line {line}: {error.param} {error.problem}") from None

    corpus = Perplexity.of_corpus(results)
    if as_json:
        rows = [
            {"line": document.line, **result.to_json()}
            for document, result in zip(documents, results, strict=True)
        ]
        print(json.dumps(corpus.to_json() | {"documents": rows}))
    else:
        console = Console(markup=False, highlight=False)
        if show:
            tokenizer = Tokenizer(llm.get_tokenizer())
            for result in results:
                console.print(_coloured(result, tokenizer), end="\n\n")
            console.print(_legend())
        console.print(_table(documents, results, corpus))
    if math.isnan(corpus.logprob):
        raise EngineError("the model's logits were not finite for some documents")


def _table(documents: list["Document"], results: list["Perplexity"], corpus: "Perplexity") -> Table:
    numbers = ("Line", "Tokens", "Perplexity", "Bits/byte")
    table = Table(*(Column(name, justify="right", no_wrap=True) for name in numbers), expand=True)
    table.add_column("Text", no_wrap=True, ratio=1)
    for document, result in zip(documents, results, strict=True):
        preview = _printable(" ".join(document.text[:_PREVIEW_LENGTH].split()))
        table.add_row(str(document.line), *_cells(result), Text(preview))
    table.add_section()
    table.add_row("Corpus", *_cells(corpus), style="bold")
    return table


def _cells(result: "Perplexity") -> tuple[str, str, str]:
    return (
        f"{result.num_tokens:,}",
        "" if result.perplexity is None else f"{result.perplexity:.2f}",
        "" if result.bits_per_byte is None else f"{result.bits_per_byte:.3f}",
    )


def _coloured(result: "Perplexity", tokenizer: "Tokenizer") -> Text:
    """The tokens of one character share a colour, for their surprises added up."""
    from octavo.text.detokenizer import Detokenizer

    detokenizer = Detokenizer(tokenizer, [], skip_special=False)
    text = Text()
    num_unscored = len(result.token_ids) - result.num_tokens
    for token_id in result.token_ids[:num_unscored]:
        text.append(_printable(detokenizer.push(token_id)), "dim")
    bits = 0.0
    scored = zip(result.token_ids[num_unscored:], result.token_logprobs.tolist(), strict=True)
    for token_id, logprob in scored:
        bits -= logprob / math.log(2)
        piece = detokenizer.push(token_id)
        if piece:
            text.append(_printable(piece), _COLOURS[bisect(_BITS, bits)])
            bits = 0.0
    return text.append(detokenizer.flush())


def _legend() -> Text:
    labels = [*(f"under {bits}" for bits in _BITS), "more"]
    entries = [Text(label, colour) for label, colour in zip(labels, _COLOURS, strict=True)]
    return Text("Bits of surprise: ") + Text(", ").join([*entries, Text("not scored", "dim")])


def _printable(text: str) -> str:
    """A document's control characters must not reach the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
