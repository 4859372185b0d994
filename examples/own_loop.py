"""Train with a custom loop, using multibox's dataset, network and loss.

python examples/own_loop.py DATA model.safetensors [EPOCHS] [SIZE]
"""

import sys

import torch
from torch.utils.data import DataLoader

import multibox


def main(dataset_directory: str, model_path: str, epochs: str = "10", size: str = "320") -> None:
    dataset = multibox.DetectionDataset.from_folder(dataset_directory, size)
    loader = DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=multibox.collate)
    network = multibox.build("nano", dataset.classes, weights="bundled", size=size)
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(epochs) * len(loader))

    for epoch in range(int(epochs)):
        for pixels, targets in loader:
            predictions = network(network.normalise(pixels))
            loss = multibox.detection_loss(network, predictions, targets).total
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

    multibox.save(network, model_path, trained_on=dataset)
    print(multibox.evaluate(dataset_directory, model_path))


if __name__ == "__main__":
    main(*sys.argv[1:])
