"""The last steps of saving a folder, which are the same in both back ends."""

from __future__ import annotations

import dataclasses

from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.folders import card, description, hub
from slicenn._core.folders.contents import read_contents
from slicenn._core.folders.description import Description
from slicenn._core.folders.write_folder import Staging


def finish(staging: Staging, described: Description) -> None:
    """Add the description and the card to the staged files, and move all into their folder."""
    for file in staging.path.rglob(card.FILE):  # PEFT's, which knows nothing of the regions
        file.unlink()
    described = dataclasses.replace(described, files=tuple(staging.files()))
    description.write(staging.path, described)
    if card.is_replaceable(staging.folder / card.FILE):
        text = card.render(read_contents(staging.path / IN_FOLDER, described))
        (staging.path / card.FILE).write_text(text, encoding="utf-8")
    was_saved = (staging.folder / IN_FOLDER).is_file()
    adapter = (hub.PEFT_CONFIG, hub.PEFT_TENSORS, hub.MLX_TENSORS)
    staging.commit(adapter if was_saved else ())
