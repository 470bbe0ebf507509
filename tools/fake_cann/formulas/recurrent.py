"""One layer of an LSTM in one direction, of which torch_npu builds ``nn.LSTM``. Packed sequences are not simulated."""

from concurrent.futures import ThreadPoolExecutor

import torch

from fake_cann.formulas.contract import require


def _unroll(input, weight, bias, h, c):
    """Every step's output, states, gates and tanh(c). ``weight`` is [input + hidden, 4 * hidden]."""
    input, weight, bias = input.double(), weight.double(), bias.double()
    h, c, steps = h.double().flatten(0, -2), c.double().flatten(0, -2), []
    for x in input:
        i, f, j, o = (torch.cat([x, h], -1) @ weight + bias).chunk(4, -1)
        i, f, j, o = i.sigmoid(), f.sigmoid(), j.tanh(), o.sigmoid()
        c = f * c + i * j
        h = o * c.tanh()
        steps.append((h, h, c, i, j, f, o, c.tanh()))
    return [torch.stack(values) for values in zip(*steps, strict=True)]


def npu_lstm(
    input, weight, bias, seq_mask, h, c, has_biases, num_layers, dropout, train, bidirectional, batch_first, flag_seq,
    direction,
):  # fmt: skip
    """The options before ``flag_seq`` describe the whole network, and torch_npu's caller has acted on them."""
    require(not flag_seq and not direction, "packed sequences of npu_lstm are not simulated")
    return _unroll(input, weight, bias, h, c)


def npu_lstm_backward(
    grady, gradh, gradc, input, weight, bias, hx, cx, y_output, h_output, c_output, i, j, f, o, tanhc
):
    def differentiate():
        leaves = [part.clone().requires_grad_() for part in (input, weight, bias, hx, cx)]
        pairs = zip(_unroll(*leaves), (grady, gradh, gradc), strict=False)
        return torch.autograd.grad(sum((value * grad).sum() for value, grad in pairs if grad is not None), leaves)

    # Another thread has none of the caller's state, such as no_grad.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()
