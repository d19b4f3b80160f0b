"""The built-in engines. forklab finds them through an entry point, as it finds any plugin."""

from forklab_kernels.attention.engine import AttentionEngine
from forklab_kernels.conv.depthwise.engine import DepthwiseEngine
from forklab_kernels.conv.engines import ImplicitEngine
from forklab_kernels.conv.winograd import WinogradEngine
from forklab_kernels.matmul.engine import MatmulEngine
from forklab_kernels.rowwise.engine import PointwiseEngine, RowwiseEngine

ENGINE_API_VERSION = 1
ENGINES = (
    MatmulEngine(),
    AttentionEngine(),
    *map(ImplicitEngine, ("1x1", "MxN", "dilated")),
    WinogradEngine(),
    DepthwiseEngine(),
    RowwiseEngine(),
    PointwiseEngine(),
)
