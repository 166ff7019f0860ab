"""What the two capture scripts share: a Hugging Face model, its input, and a small Parquet file."""

import argparse
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mrc import MrcError
from mrc.catalog import Catalog, Model
from mrc.files import atomic_output
from mrc.trace import ObjectTrace, Provenance, write_trace

try:
    import torch
    import transformers
except ImportError as error:
    sys.exit(f"{error}. Install the capture extra: pip install '.[capture]'")


def parser(description: str, tokens: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    made.add_argument("model", help="a Hugging Face name or folder")
    made.add_argument("-o", "--output", required=True, help="the trace to write")
    made.add_argument(
        "--text", nargs="+", action="append", required=True, help="files that are joined to one sequence; repeatable"
    )
    made.add_argument("--tokens", type=positive, default=tokens, help="tokens of each sequence")
    made.add_argument("--device", default="cpu", help="where the model runs")
    return made


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def load(arguments: argparse.Namespace, **settings: str) -> tuple["torch.nn.Module", Model, list["torch.Tensor"]]:
    """The model without its output head, its geometry, and the token ids of each sequence."""
    tokenizer, sequences = transformers.AutoTokenizer.from_pretrained(arguments.model), []
    for files in arguments.text:
        text = "\n\n".join(Path(file).read_text(encoding="utf-8") for file in files)
        ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids
        if ids.shape[1] < arguments.tokens:
            raise MrcError(f"{files[0]}: the text has {ids.shape[1]:,} tokens. Add files, or lower --tokens.")
        sequences.append(ids.to(arguments.device))
    dtype = torch.float32 if arguments.device == "cpu" else "auto"
    network = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, **settings)
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, Path(arguments.model).resolve().name)
        network.config.save_pretrained(own)
        try:
            geometry = Catalog().model(own.name)
        except MrcError:
            geometry = Catalog().model(own)
    return network.base_model.to(arguments.device).eval(), geometry, sequences


def write(table: pa.Table, output: str) -> None:
    """As `write_trace` does, and then again with slow encodings that make it a few times smaller."""
    write_trace(ObjectTrace.build(table, Provenance(format="capture"), output), output)
    written = pq.ParquetFile(output).read()
    split = [field.name for field in written.schema if pa.types.is_integer(field.type)]
    with atomic_output(output, []) as scratch:
        pq.write_table(
            written,
            scratch,
            compression="zstd",
            compression_level=19,
            data_page_size=1 << 26,
            max_rows_per_page=1 << 20,
            use_dictionary=[name for name in written.column_names if name not in split],
            use_byte_stream_split=split,
        )
    print(f"Wrote {len(written):,} accesses to {output}.")


def run(main) -> None:
    try:
        with torch.inference_mode():
            main()
    except (MrcError, OSError, UnicodeError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
