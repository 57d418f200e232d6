import json
import os
import shutil
from pathlib import Path

from support import ascend_files


def analyse(profiler_path, max_process_number=1, export_type=None):
    """As the real one does, it first deletes earlier results, and it only prints its errors."""
    output = Path(profiler_path, "ASCEND_PROFILER_OUTPUT")
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    if "MSPROF_IS_MISSING" in os.environ:
        print("[ERROR] msprof command not found")
        return
    info = json.loads(next(Path(profiler_path).glob("profiler_info*.json")).read_text())
    (output / "analysed_by").write_text(str(os.getpid()))
    for kind in export_type or info["config"]["experimental_config"]["_export_type"]:
        if kind == "text":
            ascend_files.write_json(output / "trace_view.json", ascend_files.timeline())
        else:
            ascend_files.write_database(output / "ascend_pytorch_profiler.db")
