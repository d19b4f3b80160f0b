"""Multi-head attention for one chip, from parameters to binaries: python mha.py --chip gfx942"""

import argparse

import forklab as fl
from forklab.operators import Context

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--chip", default="gfx1100", help="such as gfx942, MLSS_GFX1100, sm_90 or auto")
parser.add_argument("--verbose", action="store_true", help="log each decision")
options = parser.parse_args()
if options.verbose:
    fl.set_log_level("info")

context = Context(options.chip, "MHA")
mha = context["MHA"]

# By enum, and by name. These strides say that q lies in memory as [batch, row, head, :].
mha[mha.attributes.HEADS] = 12
mha[mha.attributes.CAUSAL] = True
mha.set(q_head_stride=64, q_row_stride=12 * 64)
print(mha)

print(mha.caps())
for binary in mha.binaries():
    print(binary)
