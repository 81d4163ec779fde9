"""Where bytes can be, and how they move.

A *tier* hands out *regions*. A region is the address range of one tensor's storage in that tier, and costs
nothing until parts of it are *committed*. The blocks of a tensor are ranges of one region, so they come
and go one by one, and are contiguous whenever they are all present.
"""
