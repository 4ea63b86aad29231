import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from ridgeline.runs.run import list_runs
from scheduler.conftest import clean_up_processes  # noqa: F401 - it ends the queue's dispatcher


def test_the_documented_example_trains_agents_whose_report_has_videos(ridgeline, root, tmp_path):
    text = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    check = "import sys; assert 'torch' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", example + check], text=True)
    assert [line.split()[0] for line in output.splitlines()[:5]] == [
        "pitch=0", "pitch=-45", "pitch=0", "pitch=-45", "3000.0",
    ]  # fmt: skip

    with socket.create_server(("127.0.0.1", 0)) as server:  # mark one run as a Malmo run
        settings = list_runs(root)[0].directory.settings_file
        port = str(server.getsockname()[1])
        settings.write_text(
            settings.read_text().replace('"simulator"', '"malmo"').replace(":9000", f":{port}")
        )
        assert ridgeline("report", "--out", "out").stdout.strip() == "out/index.html"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    videos = [Image.open(path) for path in tmp_path.glob("out/films/*.gif")]
    assert [video.n_frames > 1 for video in videos] == [True, True]
    assert (tmp_path / "out/figures/path-views.png").exists()
    assert str(tmp_path) not in (tmp_path / "out/index.html").read_text()
