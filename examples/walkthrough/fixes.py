def clamp_(tensor, limit):
    tensor.clamp_(-limit, limit)
