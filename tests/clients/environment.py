"""The clients' own packages, which stay out of the project's virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
_HOME = Path.home() / ".cache" / "lmworker-tools" / "clients"
PYTHON = _HOME / "python" / "bin" / "python"
NODE_FOLDER = _HOME / "node"

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "REDOCLY_TELEMETRY": "off",
}
"""A client's only variables, so it finds no key for a tracing service either."""


def install():
    """Install whichever of the two lists has changed."""
    requirements = SOURCES / "requirements.txt"
    if _needs_install(requirements):
        subprocess.run([sys.executable, "-m", "venv", _HOME / "python"], check=True)
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "-r", requirements], check=True)
        shutil.copy(requirements, _HOME)

    package = SOURCES / "package.json"
    if _needs_install(package):
        if not (shutil.which("node") and shutil.which("npm")):
            sys.exit("Vercel's AI SDK needs node and npm on PATH.")
        NODE_FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.copy(package, NODE_FOLDER)
        quietly = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
        subprocess.run(["npm", "install", *quietly], cwd=NODE_FOLDER, check=True)
        shutil.copy(package, _HOME)
    # Node looks for packages beside the program.
    for name in ("with_ai_sdk.js", "with_generated_types.ts"):
        shutil.copy(SOURCES / name, NODE_FOLDER)


def _needs_install(wanted):
    installed = _HOME / wanted.name
    if installed.exists() and installed.read_text() == wanted.read_text():
        return False
    print(f"Installing {wanted.name} into {_HOME}.", file=sys.stderr)
    return True
