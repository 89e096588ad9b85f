"""The forward pass with 8-bit matrix products, for ONNX Runtime on a CPU."""

import numpy as np

from edge_fsdil.model.forward_graph import ForwardGraph
from edge_fsdil.model.graph import Value

_CONTRIB = "com.microsoft"


class Int8Graph(ForwardGraph):
    """Weights have a scale per output channel. Activations are scaled as they arrive, so nothing is calibrated."""

    def _linear(self, x: Value, name: str) -> Value:
        if not name[0].isdigit():
            return super()._linear(x, name)
        graph, weight = self.graph, self.weights[f"{name}.weight"].T
        scale = np.maximum(np.abs(weight).max(axis=0), 1e-12) / 127
        inputs = [
            graph.weight(f"{name}.weight", np.round(weight / scale), "int8"),
            graph.weight(f"{name}.scale", scale, "full"),
            graph.constant(np.array(0), "int8"),
            self._weight(f"{name}.bias", "full"),
        ]
        return x.op("DynamicQuantizeMatMul", *inputs, domain=_CONTRIB)
