"""Per library, a transport and a table of bindings. Only workers import them, one each."""
