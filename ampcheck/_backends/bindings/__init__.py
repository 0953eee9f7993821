"""One line per op and library: the library's own function, in 16 bits, with no upcast of ours."""
