"""How much optional work may cost. Both time and memory are counted in float64 numbers.

Work is not counted in seconds, so that a seed gives the same fit on any machine. `Plan.work` is the
count for one point of a model. A core computes about 2^20 numbers in a millisecond.
"""

# What one step may add to its cost without anyone noticing.
STEP_WORK = 2**20
# What a whole stage of `fit` may spend on being sure.
STAGE_WORK = 2**24
# What may be spent on something that the user has asked for, or that the answer needs.
THOROUGH_WORK = 2**28
# The most that correcting a guide may take: about a minute.
CORRECTION_WORK = 2**33

# The most that one working array may hold: 256 MB.
MEMORY = 2**25
# The most that one call returns: 4 GB.
MAX_OUTPUT = 16 * MEMORY
# The most that one table over enumerated states may hold, for one point: 1 GB.
MAX_STATES = 4 * MEMORY
# The allocator reuses blocks of under 32 MB. Larger ones are faulted in anew, at twice the cost.
CHUNK = 4_100_000
