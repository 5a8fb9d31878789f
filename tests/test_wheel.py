"""The wheel carries everything in the package that is not Python."""

import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent


def test_the_wheel_has_its_recipes_templates_migrations_and_type_marker(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [path for path in (ROOT / "sagaflow_mcp").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {".toml", ".html", ".sql", ".typed"} <= {path.suffix for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {path.relative_to(ROOT).as_posix() for path in files} <= set(archive.namelist())
