"""`make fuzz`: coverage-guided fuzzing of everything in `support/parsers.py`."""

import sys

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["meshd", "tomllib", "yaml"]):
        from support import parsers

    targets = (
        parsers.rpc, parsers.text_port, parsers.documents, parsers.job_items, parsers.pipe_shapes,
        parsers.launch_line, parsers.script_output, parsers.journal,
    )  # fmt: skip
    atheris.Setup(sys.argv, lambda data: data and targets[data[0] % len(targets)](data[1:]))
    atheris.Fuzz()
