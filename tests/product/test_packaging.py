import shutil
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ("targets", "simulators", "networks")


def test_the_wheel_has_every_file_under_one_name_without_the_links(tmp_path, python):
    left_out = shutil.ignore_patterns("__pycache__", ".*", *LAYERS)
    for folder in ("neuro_hw", *LAYERS):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=left_out)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    expected = {"neuro_hw/" + path.as_posix().removeprefix("neuro_hw/") for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)

    python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=tmp_path)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
