import torch

CPU = torch.device("cpu")
TRITON_DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
