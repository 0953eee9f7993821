"""What a spec may ask for. Each limit is checked before the work that it guards."""

FILE_BYTES = 8 * 2**20
NESTING = 32
VALUES = 1_000_000  # with aliases expanded
CASES = 50_000  # per spec, with sweeps expanded
RANK = 16
ELEMENTS = 2**27  # per tensor; --max-elements raises it
EXAMPLE_ELEMENTS = 2**26  # in all the tensors of a call of `compare`; `max_elements` raises it
SPAN = 2**36  # elements from a tensor's first to its last, of which few are touched
SECONDS = 120.0  # per kernel call; --timeout raises it
