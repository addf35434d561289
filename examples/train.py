"""A small training job with a common leak: it keeps every batch's logits for a final score."""

import torch
from torch import nn

STEPS, BATCH, FEATURES, CLASSES = 300, 128, 256, 1000


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 512), nn.ReLU(), nn.Linear(512, CLASSES))
    optimizer = torch.optim.Adam(model.parameters())
    history = []

    for _ in range(STEPS):
        inputs = torch.randn(BATCH, FEATURES)
        labels = inputs.argmax(dim=1)
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append((logits.detach(), labels))

    hits = sum(int((logits.argmax(dim=1) == labels).sum()) for logits, labels in history)
    print(f"accuracy {hits / (STEPS * BATCH):.3f}")


if __name__ == "__main__":
    main()
