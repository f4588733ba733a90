"""The `koopman` command line: one module per command, registered in `main`.

A command parses its options, calls the library and prints the result. It imports the library inside its
function, so that `koopman --help` starts quickly. A command's docstring is its help text.
"""
