"""The ways in which user code imports more user code, each frozen and then edited or deleted."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ridgeline.common import source_files
from ridgeline.errors import InputError

FREEZE = """
import json, sys
from pathlib import Path
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.scheduler.submission import create_runs
from ridgeline.runs.run import read_run
from ridgeline.settings.sweeps import expand_runs
from ridgeline.settings.presets import PresetRegistry
changes = {"env.kind": "gym", "env.id": f"{sys.argv[1]}:Shop-v0"}
specs = expand_runs(PresetRegistry(), ["a3c"], changes, trust_modules=True)
(directory,) = create_runs(Path("runs"), specs)
options = get_process_options(read_run(directory.path), frozen_engine=False)
print(json.dumps(options.make_environment()))
"""
PRINT_PRICE = """
import sys, traceback
from ridgeline.common.user_code import import_user_module
try:
    print(import_user_module(sys.argv[1]).get_price())
except ZeroDivisionError:
    print(traceback.format_exc())
"""
PRICE = "def get_price():\n    return 111\n"
FROM_PRICES = "from prices import get_price\n"
# Like the finder that setuptools installs for `pip install -e`, it follows the path finder.
EDITABLE_FINDER = """
import sys
from importlib.util import spec_from_file_location
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "prices":
            return spec_from_file_location(name, "<root>/library/{}/__init__.py")
sys.meta_path.append(Finder)
"""
FORMS = {
    "package with relative imports": {
        "shop/__init__.py": "from .inner.middle import get_price",
        "shop/inner/__init__.py": "",
        "shop/inner/middle.py": "from ..prices import get_price",
        "shop/prices.py": PRICE,
    },
    "namespace package": {
        "shop.py": "from lab.inner.prices import *",
        "lab/inner/prices.py": PRICE,
    },
    "import in a function": {
        "shop.py": "def get_price():\n    import os, prices as p\n    return p.get_price()",
        "prices.py": PRICE,
    },
    "sys.path.insert": {
        "shop.py": "import sys, os\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n"
        + FROM_PRICES,
        "lib/prices.py": PRICE,
    },
    "import_module": {
        "shop.py": "import importlib\nget_price = importlib.import_module('prices').get_price",
        "prices.py": PRICE,
    },
    "computed import": {
        "shop.py": "import importlib\nget_price = importlib.import_module('pri' + 'ces').get_price",
        "prices.py": PRICE,
    },
    "entry point": {
        "shop.py": "import pkgutil\nget_price = pkgutil.resolve_name('prices:get_price')",
        "prices.py": PRICE,
    },
    "PYTHONPATH": {"shop.py": FROM_PRICES, "search/prices.py": PRICE},
    "pth file": {
        "shop.py": FROM_PRICES,
        "library/prices/__init__.py": PRICE,
        "site-packages/editable.pth": "<root>/library",
    },
    "editable finder": {
        "shop.py": FROM_PRICES,
        "library/prices/__init__.py": PRICE,
        "site-packages/editable.pth": "import editable_finder",
        "site-packages/editable_finder.py": EDITABLE_FINDER.format("prices"),
    },
    "editable finder with package_dir": {
        "shop.py": FROM_PRICES,
        "library/src/__init__.py": PRICE,
        "site-packages/editable.pth": "import editable_finder",
        "site-packages/editable_finder.py": EDITABLE_FINDER.format("src"),
    },
}


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.replace("<root>", str(Path.cwd())))


def run_script(script, environment):
    script = f"import site; site.addsitedir('site-packages')\n{script}"
    command = [sys.executable, "-P", "-c", script, "shop"]
    return subprocess.check_output(command, env=environment, text=True).strip()


def freeze_files(files):
    """Returns the environment variables of a process that executes the snapshot of `files`."""
    write_files(files)
    return json.loads(
        run_script(FREEZE, os.environ | {"PYTHONPATH": str(Path("search").resolve())})
    )


@pytest.mark.parametrize("form", FORMS)
def test_edited_source_is_not_imported(form):
    environment = freeze_files(FORMS[form])
    write_files({name: text.replace("111", "9") for name, text in FORMS[form].items()})
    assert run_script(PRINT_PRICE, environment) == "111"


def test_deleted_and_renamed_source_is_still_imported():
    environment = freeze_files({"shop/__init__.py": FROM_PRICES, "prices.py": PRICE})
    shutil.rmtree("shop")
    Path("prices.py").rename("costs.py")
    assert run_script(PRINT_PRICE, environment) == "111"


def test_data_beside_a_module_is_read_and_a_traceback_shows_the_frozen_line():
    source = (
        "from pathlib import Path\ndef get_price():\n"
        "    return 1 / int((Path(__file__).parent / 'data/divisor').read_text())  # frozen line"
    )
    environment = freeze_files({"shop/__init__.py": source, "shop/data/divisor": "0"})
    write_files({"shop/__init__.py": "\n\n# edited line\n"})
    assert "# frozen line" in run_script(PRINT_PRICE, environment)


def test_data_environments_runs_and_unimported_scripts_are_left_out():
    names = [
        "shop/__init__.py", "shop/weights.bin", "shop/venv/pyvenv.cfg", "shop/venv/lib/big.py",
        "shop/.venv/big.py", "shop/runs/a3c-1/run.json", "shop/runs/a3c-1/notes.py", "plot.py",
        *(f"shop/data/{index}.png" for index in range(300)),
    ]  # fmt: skip
    write_files(dict.fromkeys(names, "import numpy"))
    source = source_files.discover_source([Path("shop").absolute()])
    assert list(source.archive.files) == ["shop/__init__.py"]


def test_source_over_the_size_limit_is_refused():
    write_files({"shop.py": "import table", "table.py": ""})
    os.truncate("table.py", 33 * 10**6)
    with pytest.raises(InputError, match=r"table\.py.*limit of 32 MB"):
        source_files.discover_source([Path("shop.py").absolute()])
