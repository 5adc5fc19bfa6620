"""Runs the `flwr-split` command for a benchmark."""

import json
import subprocess
import sys
from pathlib import Path

PRESETS = Path(__file__).parent.parent / "strategies"


def run(folder: Path | str, preset: str, settings: dict, *flags: str) -> list[dict]:
    """Run a preset with other settings, and return the rounds' metrics."""
    words = [f"-c{key}='{value}'" for key, value in {**settings, "output-dir": folder}.items()]
    command = [Path(sys.executable).with_name("flwr-split"), "run", PRESETS / f"{preset}.toml"]
    subprocess.run([*command, *flags, *words], check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
