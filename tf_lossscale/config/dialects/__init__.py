"""Other systems' keys and defaults, each turned into one of our rules.

Every key is checked here, before it is converted, so that an error names the key
and the value that the user wrote. What becomes of the keys that a dialect does not ask
for is decided in `mappings.py`, in one way for all.
"""

from collections.abc import Callable, Mapping

from tf_lossscale.config.dialects import deepspeed, fairseq, flat, mindspore, openseq2seq, paddle
from tf_lossscale.config.settings import Settings
from tf_lossscale.rules import Rule

DIALECTS: Mapping[str, Callable[[Settings], Rule]] = {
    "axon": flat.axon,
    "deepspeed": deepspeed.read,
    "fairseq": fairseq.read,
    "keras": flat.keras,
    "megatron": flat.megatron,
    "mindspore": mindspore.read,
    "openseq2seq": openseq2seq.read,
    "paddle": paddle.static_graph,
    "paddle_fluid": paddle.fluid,
    "paddle_grad_scaler": paddle.grad_scaler,
    "torch": flat.torch,
}
