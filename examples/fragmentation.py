"""Runs a GPU out of memory with most of it free: small results settle in large segments."""

import torch

MIB = 1 << 20


def main() -> None:
    large = torch.cuda.mem_get_info()[0] // 9 // (2 * MIB) * 2 * MIB
    warm_up = [torch.empty(large, dtype=torch.uint8, device="cuda") for _ in range(8)]
    del warm_up

    batches, results = [], []
    for size in range(4 * MIB, 36 * MIB, 4 * MIB):
        batches.append(torch.empty(large - size, dtype=torch.uint8, device="cuda"))
        results.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    batches.clear()
    torch.empty(3 * large, dtype=torch.uint8, device="cuda")


if __name__ == "__main__":
    main()
