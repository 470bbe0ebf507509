import torch
from my_trainer import config
from my_trainer.data import build_dataset
from my_trainer.model import Block, gather

settings = config.load()
torch.manual_seed(0)
torch.set_default_device("cuda")
block = Block(settings["width"], settings["width"])
output = gather(block(torch.tensor(build_dataset(settings["width"]))))
print(settings["attention"], output.device.type, tuple(output.shape))
