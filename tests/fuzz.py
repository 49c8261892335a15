"""`make fuzz`: coverage-guided fuzzing of the RPC, text and manifest parsers."""

import sys

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["meshd", "tomllib", "yaml"]):
        from support import parsers

    targets = parsers.rpc, parsers.text_port, parsers.documents
    atheris.Setup(sys.argv, lambda data: data and targets[data[0] % len(targets)](data[1:]))
    atheris.Fuzz()
