"""Carry a split made in mid-run, and what it froze, through a Lightning checkpoint.

Lightning builds the model afresh and then loads its state dict, which holds values but no regions.
So the checkpoint also gets a file of regions, which is loaded before the optimizer is made.
"""

import io
import tempfile

import lightning
import torch
from torch import nn

import slicenn.torch as snn
from slicenn import at


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 6)

    def training_step(self, x):
        return (self.layer(x) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            snn.split(self, "layer", {"settled": at[:2]}, optimizer=self.trainer.optimizers)
            snn.freeze(self, "settled")

    def on_save_checkpoint(self, checkpoint):
        file = io.BytesIO()
        snn.save_regions(self, file)
        checkpoint["regions"] = file.getvalue()

    def on_load_checkpoint(self, checkpoint):
        snn.load_regions(self, io.BytesIO(checkpoint["regions"]), check_base=False)


def fit(epochs, resume=None, seed=0):
    torch.manual_seed(seed)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, enable_checkpointing=False, **quiet)
    data = torch.utils.data.DataLoader(torch.arange(24.0).view(6, 4).sin(), batch_size=3)
    trainer.fit(Regressor(), data, ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fit(2).save_checkpoint(f"{folder}/two_epochs.ckpt")
        resumed = fit(4, f"{folder}/two_epochs.ckpt", seed=1).lightning_module
    unbroken = fit(4).lightning_module
    print("Frozen:", *(a for a, leaf in snn.leaves(resumed).items() if not leaf.requires_grad))
    print("Equal to an unbroken run:", torch.equal(resumed.layer.weight, unbroken.layer.weight))
