import pytest
import torch

from llm_data.scoring.attention import flash, flex


@pytest.fixture
def graphs(monkeypatch):
    """Send a CPU's attention down the GPU's path, and give the graphs that dynamo compiles for it.

    They run forward and backward in torch's reference for FlexAttention, which masks every block.
    """
    found = []

    def backend(graph, inputs):
        found.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(flash, "supports", lambda *_: False)
    monkeypatch.setattr(flex, "supports", lambda *_: True)
    # It refuses gradients on a CPU, for which inductor has no kernel.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield found
    torch.compiler.reset()
