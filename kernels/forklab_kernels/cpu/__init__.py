"""Every family's offers, limits and cost estimates on the CPU."""

from forklab_kernels.cpu.attention import attention_microseconds, attention_offers, check_attention
from forklab_kernels.cpu.matmul import check_matmul, matmul_microseconds, matmul_offers
from forklab_kernels.cpu.streaming import (
    depthwise_microseconds,
    depthwise_offers,
    rowwise_microseconds,
    rowwise_offers,
)

__all__ = [
    "attention_microseconds",
    "attention_offers",
    "check_attention",
    "check_matmul",
    "depthwise_microseconds",
    "depthwise_offers",
    "matmul_microseconds",
    "matmul_offers",
    "rowwise_microseconds",
    "rowwise_offers",
]
