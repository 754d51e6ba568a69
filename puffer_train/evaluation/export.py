"""Writing an agent to a file for use without the trainer. The file's ending picks the format."""

import os
from pathlib import Path

from puffer_train.core.atomic import write_atomically
from puffer_train.core.errors import UsageError
from puffer_train.core.extras import require
from puffer_train.core.results import Result
from puffer_train.evaluation.header import header
from puffer_train.runs.saved import RunPath, TrainedPolicy, open_run


def export(
    agent: TrainedPolicy | RunPath, path: str | os.PathLike[str], *, outputs: bool = False
) -> Result:
    """Write FILE.h or FILE.onnx, and return its `path` and the forms of `inputs` and `outputs`.

    With `outputs`, an ONNX model also gives the logits, the means, their deviations and the value.
    """
    file = Path(path).expanduser()
    ending = file.suffix.lower()
    if ending not in (".h", ".onnx"):
        raise UsageError(f"The model's file must end in .h or .onnx, and {file} does not.")
    if not file.parent.is_dir():
        raise UsageError(f"Cannot write {file}: there is no folder {file.parent}.")
    if ending == ".onnx":
        require("onnxscript", extra="onnx", purpose="Exporting to ONNX")
    elif outputs:
        raise UsageError(
            "--outputs (in Python, outputs=) is for ONNX. Leave it out: a C header always gives "
            "the logits and the means."
        )
    agent = agent if isinstance(agent, TrainedPolicy) else open_run(agent).load_policy()
    if ending == ".onnx":
        from puffer_train.evaluation.onnx import model

        content, facts = model(agent, outputs)
    else:
        content, facts = header(agent, file.stem)
    try:
        write_atomically(file, content)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error
    return Result(path=str(file.absolute()), **facts)
