"""A classifier head that gains two classes with each of three tasks.

The data is synthetic: one Gaussian cluster of features for each class. Each task trains only its
own rows, on its own classes and a few kept examples of the earlier ones, under one optimizer.
"""

import torch
import torch.nn.functional as F

import slicenn.torch as snn
from slicenn import at

torch.manual_seed(0)
centres = torch.randn(6, 32)


def examples(classes, count):
    labels = torch.tensor(classes, dtype=torch.long).repeat(count)
    return centres[labels] + torch.randn(len(labels), 32), labels


head = snn.SlicedLinear(32, 2, regions={"task0": at[:]})
optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)

for task in range(3):
    if task:
        snn.grow(head, "", 2, name=f"task{task}", optimizer=optimizer)
    snn.train_only(head, f"task{task}")
    before = snn.snapshot(head)

    new, kept = examples(range(2 * task, 2 * task + 2), 200), examples(range(2 * task), 20)
    features, labels = torch.cat([new[0], kept[0]]), torch.cat([new[1], kept[1]])
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(head(features), labels).backward()
        optimizer.step()

    features, labels = examples(range(head.out_features), 200)
    accuracy = (head(features).argmax(-1) == labels).float().mean()
    print(
        f"{head.out_features} classes: accuracy {accuracy:.2f}; moved {', '.join(before.moved())}"
    )
