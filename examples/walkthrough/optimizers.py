def build_optimizer(parameters):
    from apex.optimizers import FusedAdam  # a CUDA extension

    return FusedAdam(parameters, lr=1e-2, weight_decay=0.01)
