"""Size limits for specs. Each is far above real model sizes, and exceeding one fails fast."""

MAX_FILE_CHARACTERS = 131_072
MAX_TOTAL_CHARACTERS = 2 * MAX_FILE_CHARACTERS
"""Maximum combined length of a spec and its transitive imports."""
MAX_NESTING_DEPTH = 128
"""Maximum nesting depth of brackets, operators and blocks within one declaration."""
MAX_CALL_DEPTH = 32
"""Maximum depth of nested layer calls, and of nested imports."""
MAX_UNROLLED_STEPS = 100_000
"""Maximum count of evaluated expressions plus IR nodes, after unrolling and layer inlining."""
MAX_PARAMETERS = 10_000_000_000
MAX_ROW_WIDTH = 100_000_000
"""Maximum number of elements in one row of a tensor."""
MAX_COMPLETE_NODES = 8192
"""Maximum node count per graph for `complete`. At this size the edge index alone takes 1 GiB."""
MAX_NEIGHBOR_CANDIDATES = 200_000_000
"""Maximum count of pairs that one `radius` tests: about 6 for each edge, in 3 dimensions."""
MAX_PERIODIC_IMAGES_PER_AXIS = 256
MAX_AXES = 6
MAX_REPORTED_ERRORS = 20
