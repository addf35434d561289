"""Leak: each epoch's validation probabilities join a history that is never cleared.

The 50 training steps of an epoch are clean. Memory rises only between epochs, by one
2048 x 512 float32 tensor (4 MiB). An iteration is an epoch here.
"""

import argparse

import torch
from torch import nn

STEPS, BATCH, HELD_OUT, FEATURES, CLASSES = 50, 64, 2048, 64, 512


class Trainer:
    def __init__(self, device: str) -> None:
        self.device = device
        self.model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES)).to(
            device
        )
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.held_out = torch.randn(HELD_OUT, FEATURES, device=device)
        self.history: list[torch.Tensor] = []

    def train_epoch(self) -> None:
        for _ in range(STEPS):
            inputs = torch.randn(BATCH, FEATURES, device=self.device)
            loss = nn.functional.cross_entropy(self.model(inputs), inputs.argmax(dim=1))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    @torch.no_grad()
    def validate(self) -> None:
        logits = self.model(self.held_out)
        probabilities = logits.softmax(dim=1)  # ALLOCATES
        self.history.append(probabilities)  # HOLDS

    def accuracy(self) -> float:
        hits = self.history[-1].argmax(dim=1) == self.held_out.argmax(dim=1)
        return hits.float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--iterations", type=int, default=12)
    args = parser.parse_args()

    torch.manual_seed(0)
    trainer = Trainer(args.device)
    for epoch in range(args.iterations):
        trainer.train_epoch()
        trainer.validate()
        print(f"epoch {epoch}: accuracy {trainer.accuracy():.3f}")
        if args.fixed:
            trainer.history.clear()


if __name__ == "__main__":
    main()
