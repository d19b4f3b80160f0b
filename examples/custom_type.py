"""A type of one's own that sets many parameters at once."""

from dataclasses import dataclass

from forklab.operators import Context, register_type


@dataclass
class ModelShape:
    hidden: int
    heads: int
    tokens: int


def parameters_of(shape):
    return {
        "heads": shape.heads,
        "head_size": shape.hidden // shape.heads,
        "query_length": shape.tokens,
        "key_length": shape.tokens,
    }


register_type(ModelShape, parameters_of)
mha = Context("gfx90a", "MHA")["MHA"].apply(ModelShape(hidden=768, heads=12, tokens=1024))
print(mha)
print(mha.caps())
