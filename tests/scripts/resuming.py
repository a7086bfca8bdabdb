"""Trains at 2 x 4 under a trainer, maybe from a checkpoint, and prints each step's samples."""

import collections
import sys

import torch

kind, folder, *checkpoint = sys.argv[1:]
rows = [{"x": each} for each in torch.ones(96, 2)]
seen, layer = collections.Counter(), torch.nn.Linear(2, 1)

if kind == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            seen[self.global_step] += len(batch["x"])
            return self.layer(batch["x"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    (module := Module()).layer = layer
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=5, save_top_k=-1
    )
    lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=4, callbacks=[saving], logger=False
    ).fit(module, torch.utils.data.DataLoader(rows, 2), ckpt_path=next(iter(checkpoint), None))
else:
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            seen[self.state.global_step] += len(inputs["x"])
            return model(inputs["x"]).mean()

    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=2, save_steps=5, use_cpu=True, remove_unused_columns=False, **batch
    )
    Trainer(layer, arguments, train_dataset=rows).train(*checkpoint)
print("\nsaw", dict(seen))
