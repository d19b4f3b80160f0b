"""Four convolutions in one context. Each goes to the first case that takes it."""

from forklab.operators import Context

context = Context("MLSS_GFX1201", "CONV", "CONV", "CONV_DILATED", "CONV_DEPTHWISE")
context[0].set(filter_height=1, filter_width=1, pad_top=0, pad_bottom=0, pad_left=0, pad_right=0)
context[1].set(filters=128, bias=True, activation="relu")

for caps, binaries in zip(context.caps(), context.binaries(), strict=True):
    print(f"{caps.operator} is of the case {caps.chosen.case}")
    print(*binaries, sep="\n")
