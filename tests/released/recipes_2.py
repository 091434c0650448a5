"""What release 0.2's samples hold. They were stored by running this with that release installed:

python -m tests.released.recipes_2 tests/data/release2
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import slicenn
import slicenn.hf
import slicenn.mlx
from tests.released import recipes, trainers_2
from tests.released.models_2 import BACKENDS, KINDS, prepared

TORCH = BACKENDS["torch"]


def dump(file, value):
    Path(file).write_bytes(pickle.dumps(value))


def store_run(backend, kind, folder):
    """A run after three steps, in every form, and the values before and after its fourth step."""
    folder.mkdir()
    model, optimizer = prepared(backend, kind)
    for _ in range(3):
        backend.step(model, optimizer)
    # Straight after a step, what a torch overlay's `rest` holds under its regions is one step old.
    dump(folder / "run.pickle", (model, optimizer))
    backend.save_checkpoints(model, optimizer, folder)
    backend.snn.save_regions(model, folder / "file.safetensors")
    np.savez(folder / "saved.npz", **backend.trainable(model))
    np.save(folder / "output.npy", backend.numpy(backend.output(model)))
    backend.step(model, optimizer)
    np.savez(folder / "next.npz", **backend.trainable(model))


def store_summary(backend):
    """Release 0.2 could not pickle a snapshot, so there is no sample of one."""
    summary = backend.snn.summary(*prepared(backend, "wide"))
    dump(f"{backend.name}_summary.pickle", {"summary": summary, "text": str(summary)})


def store_merged(backend):
    model, optimizer = prepared(backend, "chosen")
    backend.step(model, optimizer)
    backend.snn.merge(model)
    backend.snn.freeze(model, "*")
    dump(f"{backend.name}_merged.pickle", model)


def drop_in_layers(backend, table):
    snn, regions = backend.snn, {"first": slicenn.at[1:3, :2]}
    layers = snn.SlicedLinear(4, 4, regions=regions), snn.SlicedEmbedding(4, 4, regions=regions)
    return [*layers, snn.SlicedTensor(table, regions)]


def store_layers(backend):
    layers = drop_in_layers(backend, backend.layers(backend.stock("plain"))[0].weight)
    if backend is TORCH:
        slicenn.set_state_dict_format(layers[0], "regions")
    dump(f"{backend.name}_layers.pickle", [(x, backend.numpy(x.weight)) for x in layers])


def store_trainer(run):
    folder = Path(f"trainer_{run}")
    trainer = trainers_2.trainer(run, folder)
    trainer.train()
    shutil.rmtree(folder / "checkpoint-4")
    for card in folder.rglob("README.md"):  # PEFT's model card, which nothing reads
        card.unlink()
    np.savez(folder / "end.npz", **TORCH.trainable(trainer.model))
    if run == "with_regions":
        slicenn.hf.save_tokens(trainer.model, trainer.processing_class, "tokens.safetensors")


def store():
    for backend in BACKENDS.values():
        for kind in KINDS:
            store_run(backend, kind, Path(f"{backend.name}_{kind}"))
        store_summary(backend)
        store_merged(backend)
        store_layers(backend)
    for run in trainers_2.RUNS:
        store_trainer(run)
    heads = slicenn.pattern("(head d) d_in", head=3)
    dump("regions.pickle", {"regions": recipes.regions(), "pattern": heads})
    dump("callables.pickle", recipes.callables())
    dump("callback.pickle", slicenn.hf.RegionsCallback(trainers_2.stock()[1]))
    valve = slicenn.gate(torch.ones(2))[1]
    valve.close()
    dump("valve.pickle", valve)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])  # a trainer records the path of its folder
    store()
