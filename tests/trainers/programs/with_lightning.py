"""Lightning, whose CSVLogger writes training and validation in separate rows."""

import lightning
import torch
from task import FEATURES, OUTPUT, STEPS, batch, has_fault


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(FEATURES, 1)

    def loss(self, name, data):
        loss = torch.nn.functional.mse_loss(self.linear(data[0]), data[1])
        self.log(name, loss)
        return loss

    def training_step(self, data):
        self.trainer.should_stop |= has_fault("exit", self.global_step)
        return self.loss("train_loss", data)

    def validation_step(self, data):
        self.loss("val_loss", data)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


def loader(steps, rank):
    return torch.utils.data.DataLoader([batch(step, rank) for step in range(steps)], batch_size=None)


torch.manual_seed(0)
logger = lightning.pytorch.loggers.CSVLogger(OUTPUT)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1, logger=logger, log_every_n_steps=5, enable_checkpointing=False
)
trainer.fit(Model(), loader(STEPS, rank=0), loader(2, rank=1))
