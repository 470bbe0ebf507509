"""Answers the programs that count GPUs without asking ``torch.cuda``: torchrun, and a script that runs nvidia-smi."""
