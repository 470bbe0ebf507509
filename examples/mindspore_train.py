"""A MindSpore script that plain Python cannot run on a CPU: python -m autopatch examples/mindspore_train.py

A frozen bfloat16 encoder reads float32 features, its output is scattered among bfloat16 token embeddings, and a
float32 head is trained on the result.
"""

import mindspore as ms
import numpy as np
from mindspore import mint, nn

rng = np.random.default_rng(0)
ms.set_seed(0)


def frozen(*shape):
    return ms.Tensor(rng.normal(size=shape) / shape[-1] ** 0.5, ms.float32).to(ms.bfloat16)


encoder, tokens, head = frozen(16, 8), frozen(64, 4, 16), mint.nn.Linear(64, 2)
is_image = ms.Tensor(np.broadcast_to(np.arange(4)[:, None] == 1, (64, 4, 16)).copy())


def loss_of(features, labels):
    embeddings = tokens.masked_scatter(is_image, mint.nn.functional.linear(features, encoder))
    return ms.ops.cross_entropy(head(embeddings.reshape(64, -1)), labels)


optimizer = nn.Adam(head.trainable_params(), 0.05)
with_gradients = ms.value_and_grad(loss_of, None, optimizer.parameters)
for step in range(1, 41):
    features = rng.normal(size=(64, 8))
    loss, gradients = with_gradients(ms.Tensor(features, ms.float32), ms.Tensor(features.sum(1) > 0, ms.int32))
    optimizer(gradients)
    if step in (1, 40):
        print(f"step {step} loss {float(loss):.4f}")
