import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, longtrail, write_rows


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["run", "smoke", "sed=1"], 1)])
def test_help_and_config_errors_do_not_import_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "longtrail", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert "longtrail.cli.main" in result.stderr and "torch" not in result.stderr
    assert ("omegaconf" in result.stderr) == bool(status)
    assert "Traceback" not in result.stderr and ("The nearest is seed" in result.stderr) == bool(status)


def test_search_and_browse_show_pages_as_text(tmp_path):
    page = {"url": "u://1", "title": "Tea", "text": "Tea is [bold]green\x1b[2J."}
    recipe = ("smoke", f"out={tmp_path}/run", f"corpus={write_rows(tmp_path / 'pages.jsonl', page)}")
    found = json.loads(longtrail("search", *recipe, "-q", "tea", "-q", "zebra", "--json").stdout)
    assert found == [[{"url": "u://1", "title": "Tea", "snippet": page["text"]}], []]
    assert json.loads(longtrail("browse", *recipe, "--url", "u://1", "--json").stdout) == page
    assert longtrail("browse", *recipe, "--url", "u://1").stdout == "Tea (u://1)\nTea is [bold]green[2J.\n"
    assert "no such page" in longtrail("browse", *recipe, "--url", "u://2", status=1).stderr


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "longtrail/core/chatml.jinja" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    program = "import longtrail.cli.main as cli; print(cli.__file__); cli.main()"
    short = (
        "sft.max_steps=2",
        "grpo.max_steps=1",
        "agent.turn_tokens=4",
        "filter.tries=1",
        "eval.questions=2",
    )
    result = subprocess.run(
        [sys.executable, "-c", program, "run", "smoke", *short],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site")) and (tmp_path / "runs/smoke/report.html").exists()
