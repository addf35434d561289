"""family.py fork|spawn|forkserver|ranks: every worker or rank keeps a tensor of a marked size."""

import sys

import torch
import torch.distributed

kept = []


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        kept.append(torch.ones(12_345, dtype=torch.uint8))  # KEEPS
        return index


if __name__ == "__main__" and sys.argv[1] == "ranks":
    torch.distributed.init_process_group("gloo")
    total = torch.tensor(sum(Data()[index] for index in range(4)))
    torch.distributed.all_reduce(total)
    print(total.item())
    torch.distributed.destroy_process_group()
elif __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context=sys.argv[1])
    print(sum(loader).item())
