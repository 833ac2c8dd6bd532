"""Hugging Face's Trainer, which writes trainer_state.json and logs a NaN loss as 0."""

import torch
from task import FEATURES, OUTPUT, STEPS, batch, has_fault
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(inputs), labels)}


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        for step in range(STEPS):
            yield dict(zip(("inputs", "labels"), map(torch.from_numpy, batch(step)), strict=True))


class ExitEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= has_fault("exit", state.global_step)


torch.manual_seed(0)
arguments = TrainingArguments(
    OUTPUT,
    max_steps=STEPS,
    per_device_train_batch_size=1,
    optim="sgd",
    learning_rate=0.3,
    logging_steps=5,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(Model(FEATURES, 1), arguments, train_dataset=Batches(), callbacks=[ExitEarly])
trainer.train()
trainer.save_state()
