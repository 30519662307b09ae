"""A LightningModule that classifies images, with a metric and validation."""

import sys

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 192, 4, stride=4)
        layer = nn.TransformerEncoderLayer(192, 4, 768, dropout=0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(192, 10)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def forward(self, images):
        return self.head(self.encoder(self.patches(images).flatten(2).transpose(1, 2)).mean(1))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        loss = nn.functional.cross_entropy(logits, labels)
        self.log_dict({"loss": loss, "accuracy": self.accuracy(logits, labels)})
        self.log("right", float((logits.argmax(-1) == labels).sum().item()))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(32, 3, 32, 32), torch.randint(10, (32,))), 16)
model = Classifier()
trainer = lightning.Trainer(max_epochs=1, limit_val_batches=1, enable_checkpointing=False, logger=False)
trainer.fit(model, loader, loader)
torch.save(model.state_dict(), sys.argv[-1])
