"""Grouped-query attention for one decoded token, as relocatable code."""

from forklab.operators import Context

gqa = Context("gfx942", "GQA")["GQA"]
gqa.set(heads=32, key_heads=8, query_length=1, key_length=8192, head_size=128, dtype="bf16")
print(gqa.caps())

# So few queries leave the chip idle, so the plan splits the keys and a second kernel joins the parts.
for binary in gqa.binaries(relocatable=True):
    print(binary)
